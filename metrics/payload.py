"""Gauges that mirror ranks' payloads, read at the moment of a scrape."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from metrics.rank import LABELS

FIELDS = {
    "block_size": "Tokens per block",
    "max_block_num": "Blocks in all",
    "block_num": "Blocks free now",
    "available_resource": "Share of the blocks that is free",
    "dec_token_num": "Output tokens held in reserve for each admitted request",
    "available_batch": "Free request slots",
    "max_batch_size": "Requests that could join the next prefill",
    "max_input_token_num": "The model's context length",
    "unhandled_request_num": "Requests queued on the rank",
    "running_request_num": "Requests that hold a slot",
}
TIER_FIELDS = {
    "size": ("tier_used_bytes", "Bytes in a tier; in a shared folder, those of all its ranks"),
    "capacity": ("tier_capacity_bytes", "The most that a tier may hold"),
    "speed": ("tier_speed", "Measured bytes per second of a restore; 0 if none was timed in the last minute"),
}


class PayloadGauges(Collector):
    """Ranks and routers export these gauges under different prefixes, so that scraping both counts nothing twice."""

    def __init__(self, prefix: str, payloads: Callable[[], Iterable[Any]]) -> None:
        self._prefix, self._payloads = prefix, payloads

    def collect(self) -> Iterator[GaugeMetricFamily]:
        def family(name: str, text: str, *more: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"{self._prefix}_{name}", text, labels=(*LABELS, *more))

        plain = {name: family(name, text) for name, text in FIELDS.items()}
        usage = family("cache_usage_ratio", "Share of the blocks that requests hold")
        backlog = family("backlog", "Work taken on and not yet done, in the stage's unit", "stage")
        speed = family("speed", "Measured units of work per second", "stage")
        acceptance = family("spec_acceptance_ratio", "Share of the lately proposed tokens that were kept", "proposer")
        speedup = family("spec_speedup", "Recent decode speed, over that without speculation", "proposer")
        tiers = {field: family(name, text, "tier") for field, (name, text) in TIER_FIELDS.items()}
        healthy = family("tier_healthy", "0 while a tier's disk fails or hangs", "tier")
        for payload in self._payloads():
            labels = (payload.model, payload.splitwise_role, payload.rank_id)
            for name, gauge in plain.items():
                gauge.add_metric(labels, getattr(payload, name))
            usage.add_metric(labels, 1 - payload.available_resource)
            if payload.speculation:
                acceptance.add_metric((*labels, payload.speculation), payload.acceptance)
                speedup.add_metric((*labels, payload.speculation), payload.speedup)
            for tier in payload.tiers:
                healthy.add_metric((*labels, tier.name), not tier.problem)
                for field, gauge in tiers.items():
                    gauge.add_metric((*labels, tier.name), getattr(tier, field))
            for gauge, by_stage in ((backlog, payload.backlog), (speed, payload.speeds)):
                for stage, value in by_stage.items():
                    gauge.add_metric((*labels, stage), value)
        yield from (*plain.values(), usage, backlog, speed, acceptance, speedup, *tiers.values(), healthy)
