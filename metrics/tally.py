"""Counters and histograms that one thread at a time writes.

They are on the path of every step and token, where prometheus_client's own classes, with their locks, cost too much.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Generic, TypeVar

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from metrics.buckets import SECONDS


class Count:
    __slots__ = ("total",)

    def __init__(self) -> None:
        self.total = 0

    def inc(self, amount: int = 1) -> None:
        self.total += amount


class Spread:
    """Unlike Prometheus's buckets, each of `counts` leaves out those before it."""

    __slots__ = ("_bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self._bounds, value)] += times
        self.total += times * value


S = TypeVar("S", Count, Spread)


class _Family(Collector, Generic[S]):
    _kind: Callable[[], S]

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
        for values, count in list(self.series.items()):
            family.add_metric(values, count.total)
        yield family


class Spreads(_Family[Spread]):
    def __init__(
        self,
        name: str,
        text: str,
        labels: Sequence[str],
        registry: CollectorRegistry,
        bounds: Sequence[float] = SECONDS,
    ) -> None:
        self._kind = partial(Spread, bounds)
        self._names = [*map(floatToGoString, bounds), "+Inf"]
        super().__init__(name, text, labels, registry)

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        for values, spread in list(self.series.items()):
            family.add_metric(values, list(zip(self._names, accumulate(spread.counts), strict=True)), spread.total)
        yield family
