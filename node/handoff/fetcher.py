"""Copies chunks from one sender into this worker's pages, and keeps the transports to that sender's workers."""

import logging
import time
from functools import partial

from adapter.auth import Keys
from adapter.handoff import Fetch, Fetched, Shard
from adapter.messages import Source
from node.handoff.fetches import slowest
from node.handoff.pieces import suppliers
from node.handoff.spans import Blocks, Holding, Spans, Supply, blocks_of, stretches_of, supplies
from node.handoff.store import Store
from node.handoff.transports.choice import Failures, Route
from node.handoff.transports.host_path import HostPath
from node.handoff.transports.in_process import InProcess
from node.handoff.transports.transport import Transport
from node.settings import Transport as Choice

log = logging.getLogger("baton.handoff")


RETRY_SECONDS = 600.0  # after which the faster ways that had failed get another try
_Plan = list[tuple[Supply, Blocks, Spans]]  # the sender's workers that have any of our bytes, and where those go


class Fetcher:
    def __init__(self, store: Store, keys: Keys | None, choice: Choice, neighbour: Store | None = None) -> None:
        """`neighbour` is one of the sender's workers, if that is in this process."""
        self._store, self._keys, self._choice, self._neighbour = store, keys, choice, neighbour
        self._failed = Failures()
        self._transports: dict[Shard, Transport] = {}
        self._supplies: dict[tuple[Shard, ...], list[Supply]] = {}  # by the workers of one of its replicas
        self._used_at = time.monotonic()

    @property
    def is_open(self) -> bool:
        return bool(self._transports)

    def copy(self, fetch: Fetch) -> Fetched:
        store, chunk = self._store, fetch.chunk
        if not len(chunk.pages or chunk.blocks) == len(chunk.blocks) == len(fetch.into):
            raise ValueError(f"a chunk of {len(chunk.pages or chunk.blocks)} pages doesn't fit {len(fetch.into)}")
        if self._failed and time.monotonic() - max(self._failed.values()) > RETRY_SECONDS:
            self.reset()
        if by_cells := not chunk.parts and store.shard.ways.is_plain:
            shards, plan = suppliers(chunk.shards, store.shard.cells), []
        else:  # a worker that has no part in the chunk still names a transport
            plan = self._plan(fetch)
            shards = [supply.shard for supply, _, _ in plan] or (chunk.parts or chunk.shards)[:1]
        for shard in shards:
            if shard not in self._transports:
                self._transports[shard] = self._open(fetch.source, shard)
        began = time.perf_counter()
        if by_cells:
            self._copy_cells(fetch, shards)
        else:
            self._copy_spans(fetch, plan)
        self._used_at = time.monotonic()
        used = slowest(self._transports[shard].name for shard in shards)
        return Fetched(fetch.number, used, time.perf_counter() - began)

    def _copy_cells(self, fetch: Fetch, shards: list[Shard]) -> None:
        chunk = fetch.chunk
        for shard in shards:
            self._transports[shard].read(chunk.pages or chunk.blocks, fetch.into, chunk.ticket)
        self._store.adopt(chunk, fetch.into, shards[0].ways.order)

    def _plan(self, fetch: Fetch) -> _Plan:
        chunk, own, whole = fetch.chunk, self._store.shard, self._store.layout.whole
        if (shards := tuple(chunk.parts or chunk.shards)) not in self._supplies:
            self._supplies[shards] = supplies(shards, Holding.of(own, whole), whole)
        stretches = stretches_of(chunk, whole)
        theirs = blocks_of(stretches, chunk.pages or chunk.blocks, chunk.edges, whole)
        every, plan = Blocks(stretches, theirs, blocks_of(stretches, fetch.into, fetch.edges, whole)), _Plan()
        for supply in self._supplies[shards]:
            blocks = every.between(supply.shard.ways, own.ways)
            if (targets := supply.ours.locate(blocks.stretches, blocks.ours, whole)).nbytes:
                plan.append((supply, blocks, targets))
        return plan

    def _copy_spans(self, fetch: Fetch, plan: _Plan) -> None:
        for supply, (stretches, theirs, ours), targets in plan:
            sources = supply.theirs.locate(stretches, theirs, self._store.layout.whole)
            self._transports[supply.shard].read_spans(sources, targets, fetch.chunk.ticket)
            self._store.adopt_spans(supply.ours, stretches, ours, supply.shard.ways.order)
        if self._store.annex:
            self._store.annex.adopt(fetch.chunk, fetch.into)

    def _open(self, source: Source, shard: Shard) -> Transport:
        if self._neighbour and shard == self._neighbour.shard:
            return HostPath("shm", self._store.pages, shard.cells, partial(InProcess, self._neighbour.pages))
        return Route(source, shard, self._store, self._keys, self._choice, self._failed).open()

    def prune(self) -> None:
        idle_seconds = time.monotonic() - self._used_at
        for shard in [shard for shard, transport in self._transports.items() if transport.is_stale(idle_seconds)]:
            self._close(shard)

    def reset(self) -> None:
        """Starts over, as after a failure, which may be why a faster way seemed not to work."""
        self._failed.clear()
        self._supplies.clear()
        for shard in list(self._transports):
            self._close(shard)

    def _close(self, shard: Shard) -> None:
        try:
            self._transports.pop(shard).close()
        except OSError as error:
            log.warning("can't close a transport: %s", error)
