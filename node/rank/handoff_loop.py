"""A rank's handoff thread: it serves the handoff socket, dials other ranks, and has their blocks copied."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import zmq
from msgspec import structs

from adapter.addresses import address_of, split_address
from adapter.auth import Keys
from adapter.handoff import Answer, Ask, Chunk, Fetch, Fetched, Pull, Shard, TransferRequest
from adapter.messages import Source
from adapter.server import Server
from adapter.sockets import dial
from adapter.wire import BadMessage, Decoder, encode
from node.cache import memory
from node.handoff.fetches import Fetches
from node.handoff.state import SILENCE_SECONDS, Copy, SendAnswer, SendAsk
from node.handoff.store import Destination, Store
from node.handoff.transfer_worker import IDLE_SECONDS, TransferWorker, slowest
from node.handoff.transports.shared_memory import SharedMemory
from node.process.mailbox import Mailbox
from node.rank.locked_core import LockedCore
from node.settings import RankSettings

log = logging.getLogger("baton.handoff")
_decode, _decode_fetched = Decoder[Answer](Answer), Decoder[Fetched](Fetched)


@dataclass
class _Connection:
    dealer: zmq.Socket[bytes]
    memory: SharedMemory | None  # the peer's whole cache, if it is on this host
    used: float
    unanswered_since: float | None = None


class HandoffLoop:
    """Between two unsharded ranks it copies blocks itself, by shared memory or from the chunk's own message.

    Any other copy is a fetch, of which each of the rank's workers does its share.
    """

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
        self._choice = settings.transport
        self._key = key or secrets.token_bytes(16)
        self._transfer_worker = TransferWorker(server, store, self._key, keys, settings.transport)
        self._shards = [store.shard, *(shard for _, shard in followers)] if store else []
        handoff_keys = keys if settings.handoff_encryption else None
        self._followers = [dial(server.context, address, handoff_keys) for address, _ in followers]
        self._copies_itself = not followers and settings.transport != "nixl"
        self._fetches = Fetches(1 + len(followers))
        self._fetched = Mailbox[Fetched]()
        self._connections: dict[tuple[str, str], _Connection] = {}  # by the peer's address and boot id
        self._poller = zmq.Poller()
        self._fresh: deque[int] = deque()  # blocks to fault in while idle, which takes longer than to copy them

    def run(self) -> NoReturn:
        for watched in (self._server.socket, self._locked.effects.fd, self._fetched.fd, *self._followers):
            self._poller.register(watched, zmq.POLLIN)
        while True:
            ready = dict(self._poller.poll(0 if self._fresh else 1000 if self._connections or self._fetches else None))
            if self._fresh and self._store and not ready:
                self._store.pages.commit(self._fresh.popleft())
            if self._server.socket in ready:
                self._serve()
            for connection in self._connections.values():
                if connection.dealer in ready:
                    self._listen(connection)
            for follower in self._followers:
                if follower in ready:
                    self._on_fetched(_decode_fetched(follower.recv_multipart()[1]))
            for fetched in self._fetched.take() if self._fetched.fd in ready else ():
                self._on_fetched(fetched)
            for effect in self._locked.effects.take():
                match effect:
                    case SendAsk():
                        self._ask(effect)
                    case SendAnswer():
                        self._answer(effect)
                    case Copy():
                        self._copy(effect)
            self._prune()

    def _serve(self) -> None:
        for peer, message in self._server.receive():
            if isinstance(message, TransferRequest):
                self._transfer_worker.serve(peer, message)
            else:
                with self._locked.acquire() as (core, now):
                    core.handoff.on_ask(peer, message, now)

    def _answer(self, effect: SendAnswer) -> None:
        answer, data = effect.answer, None
        if isinstance(answer, Chunk) and answer.blocks and self._store:
            if effect.inline and not self._followers:
                data = self._store.read(answer.blocks, self._store.shard.cells)
            answer = structs.replace(answer, shards=self._shards, ticket=self._transfer_worker.ticket)
        self._server.send(effect.peer, answer, data)

    def _ask(self, effect: SendAsk) -> None:
        if self._store:
            self._fresh += self._store.pages.fresh(effect.awaited)
        try:
            connection = self._connect(effect.source)
        except (zmq.ZMQError, ValueError) as error:  # the task then times out, as if the sender were silent
            return log.warning("can't dial rank %s: %s", effect.source.rank_id, error)
        connection.used = time.monotonic()
        connection.unanswered_since = connection.unanswered_since or connection.used
        ask = effect.ask
        if isinstance(ask, Pull):
            ask = structs.replace(ask, inline=self._copies_itself and not connection.memory)
        with suppress(zmq.Again):
            connection.dealer.send_multipart((b"", encode(ask)), zmq.NOBLOCK)

    def _listen(self, connection: _Connection) -> None:
        connection.used, connection.unanswered_since = time.monotonic(), None
        try:
            frames = connection.dealer.recv_multipart(zmq.NOBLOCK, copy=False)[1:]  # past the delimiter
            answer = _decode(frames[0].bytes if frames else b"")
        except zmq.Again:
            return  # the poller woke for a message that ZMQ then dropped
        except BadMessage as error:
            return log.warning("dropped a malformed answer to a pull: %r", str(error))
        with self._locked.acquire() as (core, now):
            core.handoff.on_answer(answer, frames[1].buffer if frames[1:] else None, now)

    def _copy(self, copy: Copy) -> None:
        transport = None
        try:
            transport = self._copy_directly(copy)
        except (ValueError, OSError) as error:  # the chunk doesn't match its bytes, or the sender has gone
            log.warning("can't copy from rank %s: %s", copy.incoming.source.rank_id, error)
        else:
            if transport is None:
                return self._fetch(copy)
        with self._locked.acquire() as (core, now):
            core.handoff.copied(copy, transport, now)

    def _copy_directly(self, copy: Copy) -> str | None:
        """Returns the transport that it used, or None if the copy needs a fetch."""
        store = self._store
        assert store is not None
        if copy.data is not None and self._copies_itself:
            store.pages.write(copy.into, np.frombuffer(copy.data, np.uint8).reshape(len(copy.into), store.block_bytes))
            return "tcp"
        if shared := self._connect(copy.incoming.source).memory:
            shared.read(store.shard, copy.chunk.blocks, destination := Destination(store, copy.into))
            destination.commit()
            return shared.name
        return None

    def _fetch(self, copy: Copy) -> None:
        fetch = Fetch(
            self._key, self._fetches.begin(copy, time.monotonic()), copy.incoming.source, copy.chunk, copy.into
        )
        for follower in self._followers:
            follower.send_multipart((b"", encode(fetch)))
        self._transfer_worker.fetch(fetch, lambda fetched: self._fetched.put([fetched]))

    def _on_fetched(self, fetched: Fetched) -> None:
        if ended := self._fetches.on_fetched(fetched, time.monotonic()):
            copy, transports = ended
            used = None if None in transports else slowest(list(filter(None, transports)))
            with self._locked.acquire() as (core, now):
                core.handoff.copied(copy, used, now)

    def _connect(self, source: Source) -> _Connection:
        key = source.address, source.boot_id
        if key not in self._connections:
            for old in [old for old in self._connections if old[0] == source.address]:
                self._close(old)
            address = address_of(*split_address(source.address))
            dealer = dial(self._server.context, address, self._keys if source.encrypted else None)
            self._poller.register(dealer, zmq.POLLIN)
            segment = source.segment if self._copies_itself and self._choice == "auto" else None
            fd = memory.open_peer(segment, source.boot_id) if segment else None
            self._connections[key] = _Connection(dealer, None if fd is None else SharedMemory(fd), time.monotonic())
        return self._connections[key]

    def _prune(self) -> None:
        """Closes idle connections, and silent ones: TCP may be slow to notice that a partition has healed."""
        now = time.monotonic()
        for key, connection in list(self._connections.items()):
            if now - connection.used > IDLE_SECONDS or now - (connection.unanswered_since or now) > SILENCE_SECONDS:
                self._close(key)
        if stalled := self._fetches.stalled(now):
            with self._locked.acquire() as (core, _):
                for copy in stalled:
                    core.handoff.stalled(copy)

    def _close(self, key: tuple[str, str]) -> None:
        connection = self._connections.pop(key)
        self._poller.unregister(connection.dealer)
        connection.dealer.close()
        if connection.memory:
            connection.memory.close()
