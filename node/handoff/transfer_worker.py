"""Each worker's part in a KV handoff: it serves its shard of the cache to other ranks, and fetches its own shard."""

import hashlib
import hmac
import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from adapter.auth import Keys
from adapter.handoff import NO_TICKET, Expose, Fetch, Fetched, Hello, Read, ReadSpans, Served, TransferRequest
from adapter.messages import Peer, Reply
from adapter.server import Server
from adapter.wire import MAX_FRAME
from node.handoff.assembler import Assembler
from node.handoff.fetcher import RETRY_SECONDS, Fetcher
from node.handoff.pages import Rows
from node.handoff.spans import Spans
from node.handoff.store import Store
from node.handoff.transports.stream_server import StreamServer
from node.process.mailbox import Mailbox
from node.settings import RankSettings

log = logging.getLogger("baton.handoff")

PRUNE_SECONDS = 0.25  # well under the time that a dead peer's successor takes to start

_Job = tuple[Fetch, Callable[[Fetched], None], float]  # (fetch, callback, time queued)


class TransferWorker:
    """Fetches from each source rank on its own thread, so a slow source blocks neither others nor the socket."""

    def __init__(
        self, server: Server[Any], store: Store | None, key: bytes, keys: Keys | None, settings: RankSettings
    ) -> None:
        """`key` is known to the rank's workers alone. An image rank has no `store`."""
        self.ticket = hashlib.sha256(key).digest()[:16]
        self.finished = Mailbox[tuple[Peer, Fetched]]()  # for `report`
        self.assembler: Assembler | None = None  # on the lead of a rank that needs one
        self._server, self._store, self._key, self._keys, self._choice = server, store, key, keys, settings.transport
        self._queues: dict[str, queue.SimpleQueue[_Job]] = {}  # by the source's boot id
        self._lock = threading.Lock()
        if store:
            StreamServer(store, keys if settings.handoff_encryption else None, self._may_read).start()

    def serve(self, peer: Peer, request: TransferRequest) -> None:
        store, send = self._store, partial(self._server.send, peer)
        agent = store.agent if store else None
        match request:
            case Hello():
                send(Hello(agent.beacon if agent else None))
            case Fetch() if store and hmac.compare_digest(request.key, self._key):
                self.fetch(request, lambda fetched: self.finished.put([(peer, fetched)]))
            case Expose() if agent and hmac.compare_digest(request.ticket, self.ticket):
                send(agent.exposed)
            case Expose() if agent and agent.trial and request.ticket == NO_TICKET:
                send(agent.trial)
            case Read() | ReadSpans() if store and self._may_read(request):
                try:
                    send(Served(), self._read(store, request))
                except (ValueError, OSError, torch.OutOfMemoryError) as error:
                    send(Reply(None, error=str(error)))
            case _:
                send(Reply(None, error="that is not for this worker, or not for this boot"))

    def _read(self, store: Store, read: Read | ReadSpans) -> Rows:
        if isinstance(read, ReadSpans):
            return store.read_spans(Spans.decode(read.spans))
        if self.assembler:
            return self.assembler.read(read)
        return (store.read if read.raw else store.read_tiled)(read.blocks, read.cells)

    def _may_read(self, read: Read | ReadSpans) -> bool:
        if read.ticket != NO_TICKET or not self._store:
            return hmac.compare_digest(read.ticket, self.ticket)
        trial, page_bytes = self._store.trial_pages, self._store.pages.page_bytes
        if isinstance(read, Read):
            first = min(read.blocks) // (self._store.shard.ways.holders if self.assembler else 1)
            return read.raw and len(read.blocks) <= len(trial) and first >= trial.start
        with suppress(ValueError):
            (spans := Spans.decode(read.spans)).check(trial.stop * page_bytes)
            return bool(spans.starts.min() >= trial.start * page_bytes) and spans.nbytes <= MAX_FRAME // 8
        return False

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
        assert self._store is not None
        jobs, fetcher, failed_at = self._queues[boot_id], Fetcher(self._store, self._keys, self._choice), 0.0
        while True:
            try:
                fetch, done, queued_at = jobs.get(timeout=PRUNE_SECONDS if fetcher.is_open else RETRY_SECONDS)
            except queue.Empty:
                if fetcher.is_open:
                    fetcher.prune()
                    continue
                with self._lock:
                    if jobs.empty():
                        del self._queues[boot_id]
                        return
                continue
            fetched = Fetched(fetch.number, None)
            if queued_at > failed_at:  # chunks queued behind a failure fail at once, instead of each timing out
                try:
                    fetched = fetcher.copy(fetch)
                except Exception as error:  # `done` must run after any error, or the blocks stay pinned
                    log.warning("can't copy from rank %s: %s", fetch.source.rank_id, error)
                    failed_at = time.monotonic()
                    fetcher.reset()
            done(fetched)
