"""A rank's handoff thread: it serves the handoff socket, dials other ranks, and has their blocks copied."""

import secrets
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, NoReturn

import zmq
from msgspec import structs

from adapter.auth import Keys
from adapter.handoff import Ask, AskTrial, Chunk, Edges, Fetch, Fetched, Pull, Shard, TransferRequest
from adapter.messages import Source
from adapter.server import Server
from adapter.sockets import dial
from adapter.wire import Decoder, encode
from node.cache.holders import Holders
from node.handoff import probe
from node.handoff.assembler import Assembler
from node.handoff.fetches import Fetches, Outcome
from node.handoff.state import SILENCE_SECONDS, Copy, SendAnswer, SendAsk
from node.handoff.store import Store
from node.handoff.transfer_worker import TransferWorker
from node.process.mailbox import Mailbox
from node.rank.locked_core import LockedCore
from node.rank.senders import Senders
from node.settings import RankSettings

_decode_fetched = Decoder[Fetched](Fetched)


class _AwaitedCopy(NamedTuple):
    """One that another thread waits for: a trial, or a load from host memory."""

    source: Source
    chunk: Chunk
    into: list[int]
    outcome: Future[Outcome]
    edges: Edges = Edges()


class HandoffLoop:
    """Every copy is a fetch, of which each of the rank's workers does its share."""

    def __init__(
        self,
        locked: LockedCore,
        server: Server[Ask | TransferRequest],
        store: Store | None,
        keys: Keys | None,
        settings: RankSettings,
        followers: Sequence[tuple[str, Shard]] = (),  # the handoff socket and the shard of each
        key: bytes | None = None,  # the worker group's secret
    ) -> None:
        self._locked, self._server, self._store, self._keys = locked, server, store, keys
        self._key = key or secrets.token_bytes(16)
        self._transfer_worker = TransferWorker(server, store, self._key, keys, settings)
        self._shards = [store.shard, *(shard for _, shard in followers)] if store else []
        self._holders = holders = Holders.of(settings.sharding)
        self._replicas = [
            [shard for shard in self._shards if shard.ways.holder // holders.stripes == replica]
            for replica in range(holders.replicas)
        ]
        handoff_keys = keys if settings.handoff_encryption else None
        self._followers = [dial(server.context, address, handoff_keys) for address, _ in followers]
        with locked.acquire(wake=False) as (core, _):
            identity = core.scheduler.identity
        self._page_bytes = identity.block_bytes
        self._trial = probe.trial_of(store, self._shards, identity.rank_id, self._page_bytes) if store else None
        if store and self._trial and not all(shard.ways.is_plain for shard in self._shards):
            assembler = Assembler(store, followers, handoff_keys, self._transfer_worker.ticket)
            self._transfer_worker.assembler = assembler
            self._trial = structs.replace(self._trial, chunk=assembler.offer(self._trial.chunk))
        self._awaited_copies = Mailbox[_AwaitedCopy]()
        self._fetches = Fetches[Copy | _AwaitedCopy](1 + len(followers))
        self._fetched = Mailbox[Fetched]()
        self._poller = zmq.Poller()
        self._senders = Senders(server.context, self._poller, keys)
        self._fresh: deque[int] = deque()  # blocks to fault in while idle, which takes longer than to copy them

    def measure(self, address: str, encrypted: bool) -> probe.Speed | None:
        """A `probe.Measure`, for any thread but the loop's own."""
        if self._trial is None:
            return None
        return probe.measure(
            address, self._keys if encrypted else None, self._trial, partial(self.pull, seconds=2 * SILENCE_SECONDS)
        )

    def pull(self, source: Source, chunk: Chunk, into: list[int], seconds: float | None = None) -> Outcome:
        """Has every worker copy its share of the chunk, and waits for them. Not for the loop's own thread."""
        self._awaited_copies.put([_AwaitedCopy(source, chunk, into, outcome := Future[Outcome]())])
        try:
            return outcome.result(seconds)
        except TimeoutError:
            return Outcome(None)

    def run(self) -> NoReturn:
        mailboxes = self._locked.effects.fd, self._fetched.fd, self._awaited_copies.fd
        for watched in (self._server.socket, *mailboxes, *self._followers):
            self._poller.register(watched, zmq.POLLIN)
        while True:
            commits = self._fresh and not self._fetches
            ready = dict(self._poller.poll(0 if commits else 1000 if self._senders or self._fetches else None))
            if commits and self._store and not ready:
                self._store.pages.commit(self._fresh.popleft())
            if self._server.socket in ready:
                self._serve()
            for answer in self._senders.answers(ready):
                with self._locked.acquire() as (core, now):
                    core.handoff.on_answer(answer, None, now)
            for follower in self._followers:
                if follower in ready:
                    self._on_fetched(_decode_fetched(follower.recv_multipart()[1]))
            for fetched in self._fetched.take() if self._fetched.fd in ready else ():
                self._on_fetched(fetched)
            for awaited in self._awaited_copies.take() if self._awaited_copies.fd in ready else ():
                self._fetch(awaited)
            for effect in self._locked.effects.take():
                match effect:
                    case SendAsk():
                        self._ask(effect)
                    case SendAnswer():
                        self._answer(effect)
                    case Copy():
                        self._fetch(effect)
            self._prune()

    def _serve(self) -> None:
        for peer, message in self._server.receive():
            if isinstance(message, AskTrial) and self._trial:
                self._server.send(peer, self._trial)
            elif isinstance(message, TransferRequest):
                self._transfer_worker.serve(peer, message)
            else:
                with self._locked.acquire() as (core, now):
                    core.handoff.on_ask(peer, self._bounded(message), now)

    def _bounded(self, ask: Ask) -> Ask:
        """A head's annex rides in the chunk's own message, which limits the chunk."""
        if not (isinstance(ask, Pull) and self._store and self._store.annex):
            return ask
        return structs.replace(ask, chunk_bytes=min(ask.chunk_bytes, self._store.annex.most_pages * self._page_bytes))

    def offer(self, chunk: Chunk) -> Chunk:
        """Adds the ways to read the chunk's pages. Any thread may call it."""
        assert self._store is not None
        shards = self._replicas[self._holders.replica(chunk.blocks[0]) if chunk.blocks else 0]
        return structs.replace(self._store.offer(chunk), shards=shards, ticket=self._transfer_worker.ticket)

    def _answer(self, effect: SendAnswer) -> None:
        answer, data = effect.answer, None
        if isinstance(answer, Chunk) and answer.blocks and self._store:
            answer = self.offer(answer)
            if assembler := self._transfer_worker.assembler:
                answer = assembler.offer(answer)
            if effect.inline and not self._followers:
                data = self._store.read_tiled(answer.blocks, self._store.shard.cells)
        self._server.send(effect.peer, answer, data)

    def _ask(self, effect: SendAsk) -> None:
        if self._store:
            self._fresh += self._store.pages.fresh(self._store.own_pages(effect.awaited))
        self._senders.ask(effect.source, effect.ask)

    def _fetch(self, copy: Copy | _AwaitedCopy) -> None:
        source = _source_of(copy)
        number = self._fetches.begin(copy, source.boot_id, time.monotonic())
        fetch = Fetch(self._key, number, source, copy.chunk, copy.into, copy.edges)
        for follower in self._followers:
            follower.send_multipart(
                (b"", encode(structs.replace(fetch, chunk=structs.replace(fetch.chunk, annex=None))))
            )
        self._transfer_worker.fetch(fetch, lambda fetched: self._fetched.put([fetched]))

    def _on_fetched(self, fetched: Fetched) -> None:
        if not (ended := self._fetches.on_fetched(fetched, time.monotonic())):
            return
        copy, outcome = ended
        self._senders.copied(_source_of(copy), len(copy.into) * self._page_bytes, outcome)
        if isinstance(copy, _AwaitedCopy):
            return copy.outcome.set_result(outcome)
        with self._locked.acquire() as (core, now):
            core.handoff.copied(copy, outcome.transport, now, outcome.seconds)

    def _prune(self) -> None:
        self._senders.prune(now := time.monotonic())
        if stalled := [copy for copy in self._fetches.stalled(now) if isinstance(copy, Copy)]:
            with self._locked.acquire() as (core, _):
                for copy in stalled:
                    core.handoff.stalled(copy)


def _source_of(copy: Copy | _AwaitedCopy) -> Source:
    return copy.incoming.source if isinstance(copy, Copy) else copy.source
