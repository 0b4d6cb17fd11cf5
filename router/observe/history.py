"""The last few minutes of the router's metrics, so that the status page opens with its plots drawn."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise

from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from router.dispatch.dispatcher import Dispatcher
from router.request import Outcome
from router.workers import Slots

SLOT_SECONDS = 2
SLOTS = 160


def slot_at(unix_time: float) -> int:
    return int(unix_time // SLOT_SECONDS)


class History:
    """Counts for each time slot. Slots follow the wall clock, so several workers' histories can be summed."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._slots: Slots = {}
        self._totals: dict[tuple[str, str], float] = {}

    def since(self, first: int) -> Slots:
        return {slot: counts for slot, counts in self._slots.items() if slot >= first}

    async def run(self) -> None:
        while True:
            slot = slot_at(time.time())
            await asyncio.sleep(SLOT_SECONDS - time.time() % SLOT_SECONDS + 0.01)  # a timer may fire a little early
            self.close(slot)

    def close(self, slot: int) -> None:
        totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        for model, name, value in self._read():
            totals[model, name] += value
        for (model, name), total in totals.items():
            if growth := total - self._totals.get((model, name), 0):
                self._slots.setdefault(slot, {}).setdefault(model, {})[name] = growth
        self._totals, self._slots = totals, self.since(slot - SLOTS)

    def _read(self) -> Iterator[tuple[str, str, float]]:
        metrics = self._dispatcher.metrics
        counters = {"tokens": metrics.output_tokens, "prompt": metrics.prompt_tokens, "cached": metrics.cached_tokens}
        for name, counter in counters.items():
            for sample in _samples(counter, "_total"):
                yield sample.labels["model"], name, sample.value
        for sample in _samples(metrics.requests, "_total"):
            yield sample.labels["model"], "requests", sample.value
            if Outcome(sample.labels["outcome"]).is_error:
                yield sample.labels["model"], "errors", sample.value
        for name, histogram in (("first", metrics.first_token), ("gap", metrics.gap), ("total", metrics.end_to_end)):
            for model, buckets in groupby(_samples(histogram, "_bucket"), lambda sample: sample.labels["model"]):
                cumulative = [0, *(bucket.value for bucket in buckets)]  # each bucket includes those below it
                for index, (below, up_to) in enumerate(pairwise(cumulative)):
                    yield model, f"{name}:{index}", up_to - below
        for model in self._dispatcher.registry.models:
            for (stage, transport), size in self._dispatcher.tracker.metrics_of(model).handed.items():
                yield model, f"handoff:{stage.role}:{transport}", size


def _samples(metric: Collector, suffix: str) -> list[Sample]:
    return [sample for family in metric.collect() for sample in family.samples if sample.name.endswith(suffix)]


def add_up(histories: Iterable[Slots]) -> Slots:
    total: Slots = {}
    for history in histories:
        for slot, models in history.items():
            for model, counts in models.items():
                sums = total.setdefault(slot, {}).setdefault(model, {})
                for name, count in counts.items():
                    sums[name] = sums.get(name, 0) + count
    return total
