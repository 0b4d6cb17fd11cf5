"""Counters and histograms for a single thread.

A router counts every token, and prometheus_client's own classes, with their locks, cost more than relaying it does.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import ClassVar, Generic, TypeVar

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from metrics.buckets import SECONDS

_BOUNDS = tuple(map(float, SECONDS))


class Count:
    __slots__ = ("total",)

    def __init__(self) -> None:
        self.total = 0

    def inc(self, amount: int = 1) -> None:
        self.total += amount


class Spread:
    """Seconds. Unlike Prometheus's buckets, each of `counts` leaves out those before it."""

    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.total += seconds


S = TypeVar("S", Count, Spread)


class _Family(Collector, Generic[S]):
    _kind: type[S]

    def __init__(self, name: str, text: str, labels: Sequence[str], registry: CollectorRegistry) -> None:
        self.series: dict[tuple[str, ...], S] = {}
        self._name, self._text, self._labels = name, text, labels
        registry.register(self)

    def labels(self, *values: str) -> S:
        return self.series.get(values) or self.series.setdefault(tuple(map(str, values)), self._kind())


class Counts(_Family[Count]):
    _kind = Count

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._text, labels=self._labels)
        for values, count in self.series.items():
            family.add_metric(values, count.total)
        yield family


class Spreads(_Family[Spread]):
    _kind = Spread
    _NAMES: ClassVar[list[str]] = [*map(floatToGoString, _BOUNDS), "+Inf"]

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        for values, spread in self.series.items():
            family.add_metric(values, list(zip(self._NAMES, accumulate(spread.counts), strict=True)), spread.total)
        yield family
