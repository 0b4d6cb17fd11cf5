"""A router's /metrics: its workers' counts added up, and the state of its ranks."""

import asyncio
import time

from adapter.card import TextCard
from adapter.payload import Payload
from metrics.exposition import add, join, page_of, render
from metrics.payload import PayloadGauges
from metrics.vllm import CacheSize, as_vllm, lora_requests
from router.runtime import RouterRuntime
from router.settings import RouterSettings
from router.workers import Snapshot, Workers


class MetricsPage:
    def __init__(self, runtime: RouterRuntime, workers: Workers, settings: RouterSettings) -> None:
        self._runtime, self._workers, self._settings = runtime, workers, settings
        self._metrics, self._registry = runtime.dispatcher.metrics, runtime.dispatcher.registry
        self._metrics.shared_registry.register(PayloadGauges("baton_payload", self._live_payloads))
        self._rendering = asyncio.Lock()
        self._renders = 0  # that have begun
        self._page, self._page_number = b"", 0

    async def scrape(self) -> bytes:
        """A scrape needs no key, so those that come together share a page: the first that is begun after they came."""
        earlier = self._renders
        async with self._rendering:
            if self._page_number <= earlier:
                self._renders += 1
                self._page, self._page_number = await self._render(), self._renders
        return self._page

    async def _render(self) -> bytes:
        snapshots = await self._workers.gather("metrics")
        pages = [snapshot.metrics for snapshot in snapshots]
        page = pages[0] if len(pages) == 1 else await asyncio.to_thread(add, pages)
        if self._settings.vllm_metrics:
            page += self._under_vllm_names(page, snapshots)
        self._read_gauges()
        page += render(self._metrics.shared_registry)
        if self._settings.rank_metrics:
            page = await asyncio.to_thread(join, [page, *await self._runtime.rank_metrics()])
        return page.encode()

    def _live_payloads(self) -> list[Payload]:
        return [rank.payload for rank in self._runtime.ranks.values() if rank.live]

    def _under_vllm_names(self, page: str, snapshots: list[Snapshot]) -> str:
        families = list(as_vllm(page, self._cache_sizes()))
        if slots := max((payload.max_loras for payload in self._live_payloads()), default=0):
            running = {name for snapshot in snapshots for name in snapshot.running_loras}
            waiting = {name for snapshot in snapshots for name in snapshot.waiting_loras}
            families.append(lora_requests(slots, running, waiting, time.time()))
        return page_of(families)

    def _cache_sizes(self) -> dict[str, CacheSize]:
        """Of all the live ranks of each text model."""
        sizes = {name: CacheSize() for name, model in self._registry.models.items() if isinstance(model.card, TextCard)}
        for payload in self._live_payloads():
            if size := sizes.get(payload.model):
                size.add(payload.block_size, payload.max_block_num, payload.block_num)
        return sizes

    def _read_gauges(self) -> None:
        metrics = self._metrics
        for name in self._registry.models:
            metrics.routable.labels(name).set(self._registry.routable(name))
        metrics.ranks.clear()
        for rank in self._runtime.ranks.values():
            if rank.known:
                metrics.ranks.labels(rank.payload.model, rank.payload.splitwise_role, rank.state).inc()
