"""Prometheus text."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Metric, disable_created_metrics, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

disable_created_metrics()


def render(registry: CollectorRegistry) -> str:
    return generate_latest(registry).decode()


class _Joined(Collector):
    def __init__(self, pages: Iterable[str]) -> None:
        self._pages = pages

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for page in self._pages:
            for family in text_string_to_metric_families(page):
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        yield from families.values()


def join(pages: Iterable[str]) -> str:
    """One page from several processes' pages. The format allows each metric's header only once."""
    return generate_latest(_Joined(pages)).decode()
