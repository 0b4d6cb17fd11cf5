"""Each worker's part in a KV handoff: it serves its shard of the cache to other ranks, and fetches its own shard."""

import hashlib
import hmac
import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from adapter.auth import Keys
from adapter.handoff import Expose, Fetch, Fetched, Hello, Read, Served, Shard, TransferRequest
from adapter.messages import Peer, Reply
from adapter.server import Server
from adapter.wire import MAX_FRAME
from node.handoff.pieces import suppliers
from node.handoff.store import Destination
from node.handoff.transports.choice import Transport, fastest
from node.process.mailbox import Mailbox
from node.settings import Transport as Choice

if TYPE_CHECKING:
    from node.handoff.store import Store

log = logging.getLogger("baton.handoff")

IDLE_SECONDS = 30.0  # an idle transport is then closed, since it would keep a dead peer's memory alive

_Job = tuple[Fetch, Callable[[Fetched], None], float]  # (fetch, callback, time queued)


class TransferWorker:
    """Fetches from each source rank on its own thread, so a slow source blocks neither others nor the socket."""

    def __init__(
        self, server: Server[Any], store: "Store | None", key: bytes, keys: Keys | None, choice: Choice
    ) -> None:
        """`key` is known to the rank's workers alone. An image rank has no `store`."""
        self.ticket = hashlib.sha256(key).digest()[:16]
        self.finished = Mailbox[tuple[Peer, Fetched]]()  # for `report`
        self._server, self._store, self._key, self._keys, self._choice = server, store, key, keys, choice
        self._queues: dict[str, queue.SimpleQueue[_Job]] = {}  # by the source's boot id
        self._lock = threading.Lock()

    def serve(self, peer: Peer, request: TransferRequest) -> None:
        store, send = self._store, partial(self._server.send, peer)
        match request:
            case Hello():
                send(Hello(store.agent.beacon if store and store.agent else None))
            case Fetch() if store and hmac.compare_digest(request.key, self._key):
                self.fetch(request, lambda fetched: self.finished.put([(peer, fetched)]))
            case Expose() if store and store.agent and hmac.compare_digest(request.ticket, self.ticket):
                send(store.agent.exposed)
            case Read() if store and hmac.compare_digest(request.ticket, self.ticket):
                try:
                    if len(request.blocks) * store.block_bytes > MAX_FRAME:
                        raise ValueError(f"{len(request.blocks)} blocks are more than a chunk has")
                    send(Served(), store.read(request.blocks, request.cells))
                except ValueError as error:
                    send(Reply(None, error=str(error)))
            case _:
                send(Reply(None, error="that is not for this worker, or not for this boot"))

    def report(self) -> None:
        """Tells the lead of the fetches that have ended."""
        for peer, fetched in self.finished.take():
            self._server.send(peer, fetched)

    def fetch(self, fetch: Fetch, done: Callable[[Fetched], None]) -> None:
        """Calls `done` from another thread, once nothing more can be written to the blocks."""
        boot_id = fetch.source.boot_id
        with self._lock:
            if boot_id not in self._queues:
                self._queues[boot_id] = queue.SimpleQueue()
                threading.Thread(target=self._work, args=[boot_id], name="fetch", daemon=True).start()
            self._queues[boot_id].put((fetch, done, time.monotonic()))

    def _work(self, boot_id: str) -> None:
        jobs, transports, failed_at = self._queues[boot_id], dict[Shard, Transport](), 0.0
        while True:
            try:
                fetch, done, queued_at = jobs.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                _close(transports)
                with self._lock:
                    if jobs.empty():
                        del self._queues[boot_id]
                        return
                continue
            used = None
            if queued_at > failed_at:  # chunks queued behind a failure fail at once, instead of each timing out
                try:
                    used = self._copy(fetch, transports)
                except Exception as error:  # `done` must run after any error, or the blocks stay pinned
                    log.warning("can't copy from rank %s: %s", fetch.source.rank_id, error)
                    failed_at = time.monotonic()
                    _close(transports)
            done(Fetched(fetch.number, used))

    def _copy(self, fetch: Fetch, transports: dict[Shard, Transport]) -> str:
        store, chunk = self._store, fetch.chunk
        assert store is not None
        destination, shards = Destination(store, fetch.into), suppliers(chunk.shards, store.shard.cells)
        for shard in shards:
            if shard not in transports:
                transports[shard] = fastest(fetch.source, shard, chunk.ticket, store, self._keys, self._choice)
            transports[shard].read(shard, chunk.blocks, destination)
        destination.commit()
        return slowest([transports[shard].name for shard in shards])


def slowest(transports: list[str]) -> str:
    """The transport to report for a copy whose shards came by different transports."""
    return max(transports, key=("nixl", "shm", "tcp").index)


def _close(transports: dict[Shard, Transport]) -> None:
    while transports:
        transports.popitem()[1].close()
