"""Prometheus text."""

from collections import defaultdict
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Metric, disable_created_metrics, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

disable_created_metrics()


def render(registry: CollectorRegistry) -> str:
    return generate_latest(registry).decode()


class _FixedCollector(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def page_of(families: Iterable[Metric]) -> str:
    return generate_latest(_FixedCollector(families)).decode()


def _gather(pages: Iterable[str]) -> Iterable[Metric]:
    families: dict[str, Metric] = {}
    for page in pages:
        for family in text_string_to_metric_families(page):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
    return families.values()


def join(pages: Iterable[str]) -> str:
    """One page from several processes' pages. The format allows each metric's header only once."""
    return page_of(_gather(pages))


def add(pages: Iterable[str], *, gauges: bool = True) -> str:
    """Like `join`, for pages that have the same series: each is given once, with the sum of its values."""
    families = [family for family in _gather(pages) if gauges or family.type != "gauge"]
    for family in families:
        sums: defaultdict[tuple[str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
        for sample in family.samples:
            sums[sample.name, tuple(sample.labels.items())] += sample.value
        family.samples = []
        for (name, labels), value in sums.items():
            family.add_sample(name, dict(labels), value)
    return page_of(families)
