"""Watches a cluster through a run: that each feature was really used, and that nothing was left behind."""

import asyncio
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.everything import TENANTS
from tests.processes import Baton

SETTLE_SECONDS = 12  # for a woken rank's leases to run out, and for idle connections to close
MAX_GROWTH = 1.1
FEATURES = {
    "proposed tokens accepted": ("baton_rank_spec_accepted_tokens_total", None),
    "adapters paged in": ("baton_rank_lora_page_ins_total", None),
    "tokens from host memory": ("baton_rank_tier_hit_tokens_total", "host"),
    "tokens from files": ("baton_rank_tier_hit_tokens_total", "files"),
    "pictures encoded": ("baton_rank_encoded_pictures_total", None),
}


class Audit:
    def __init__(self, server: Baton, text_node: Baton, image_node: Baton, scratch: Path) -> None:
        """`scratch` is the TMPDIR of them all."""
        self._server, self._nodes, self._scratch = server, (text_node, image_node), scratch
        self._sizes: dict[str, list[float]] = defaultdict(list)
        self._counted: Counter[tuple[str, str | None]] = Counter()
        self._latest: dict[tuple, float] = {}
        self._idle: list[dict[str, int]] = []

    async def watch(self) -> None:
        while True:
            await asyncio.to_thread(self._count)
            with suppress(psutil.NoSuchProcess):
                self._weigh()
            await asyncio.sleep(1)

    def _count(self) -> None:
        """Adds up the increases, since a rank's counters start again when it does. The last second of each is lost."""
        for family in text_string_to_metric_families(self._nodes[0].http("/metrics")[1]):
            for name, labels, value, *_ in family.samples:
                series = name, *sorted(labels.items())
                self._counted[name, labels.get("tier")] += max(0, value - self._latest.get(series, 0))
                self._latest[series] = value

    def _weigh(self) -> None:
        (router, *_), (text_engine, *text), (image_engine, *image) = (
            each.family() for each in (self._server, *self._nodes)
        )
        groups = {"router": [router], "engine": [text_engine, image_engine], "text rank": text, "image rank": image}
        for name, processes in groups.items():
            self._sizes[f"{name}, MB"].append(max(each.memory_info().rss for each in processes) / 1e6)
        for name in ("text rank", "image rank"):  # ranks come and go, so `settle` can't compare theirs
            self._sizes[f"{name}, descriptors"].append(max(each.num_fds() for each in groups[name]))

    def settle(self) -> None:
        """Lets the cluster come to rest, and notes what the system then holds for it."""
        self._server.until_ranks(sum(len(each.addresses) for each in self._nodes))
        time.sleep(SETTLE_SECONDS)
        lasting = [psutil.Process(each.process.pid) for each in (self._server, *self._nodes)]
        counts = {
            "processes": sum(len(each.family()) for each in (self._server, *self._nodes)),
            "file descriptors": sum(process.num_fds() for process in lasting),
            "temporary files": sum(path.is_file() for path in self._scratch.rglob("*")),
        }
        self._idle.append(counts)

    def _held(self) -> dict[str, int]:
        ranks = self._server.ranks()
        payloads, metric = [rank["payload"] for rank in ranks], self._server.metric
        return {
            "blocks": sum(each["max_block_num"] - each["block_num"] for each in payloads),
            "pages": sum(each["max_page_num"] - each["page_num"] for each in payloads),
            "adapter slots": sum(len(each["held_loras"]) for each in payloads),
            "tasks": sum(each["running_request_num"] + each["unhandled_request_num"] for each in payloads),
            "requests": int(metric("baton_requests_waiting") + metric("baton_requests_running")),
            "attempts": sum(rank["in_flight"] for rank in ranks),
        }

    def used_everything(self) -> bool:
        metric = self._server.metric
        used = {name: self._counted[series] for name, series in FEATURES.items()}
        used |= {
            "handoffs": metric("baton_handoff_seconds_count"),
            "attempts made again": metric("baton_retries_total"),
        }
        used |= {
            f"tokens for {name}": metric("baton_tenant_tokens_total", tenant=name, kind="output") for name in TENANTS
        }
        print("used:", ", ".join(f"{count:,.0f} {name}" for name, count in used.items()))
        return all(used.values())

    def leaked_nothing(self) -> bool:
        print("the largest of each kind of process, as the median of each fifth of the run:")
        steady = True
        for name, series in self._sizes.items():
            fifths = [np.median(part) for part in np.array_split(series, 5)]
            print(f"  {name:24}", *(f"{each:6.0f}" for each in fifths))
            steady &= fifths[-1] <= MAX_GROWTH * max(fifths[:2])
        first, last = self._idle
        leaks = self._held() | {name: last[name] - first[name] for name in last}
        print("leaked:", ", ".join(f"{count} {name}" for name, count in leaks.items()))
        return steady and max(leaks.values()) <= 0
