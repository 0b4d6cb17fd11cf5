"""The handoff loop's connections to the ranks that it pulls from."""

import logging
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass

import zmq
from msgspec import structs

from adapter.addresses import address_of, split_address
from adapter.auth import Keys
from adapter.handoff import Answer, Ask, Pull
from adapter.messages import Source
from adapter.sockets import dial
from adapter.wire import BadMessage, Decoder, encode
from node.handoff.fetches import Outcome
from node.handoff.state import CHUNK_SECONDS, SILENCE_SECONDS
from node.handoff.transports.transport import IDLE_SECONDS

log = logging.getLogger("baton.handoff")
_decode = Decoder[Answer](Answer)

MAX_CHUNK_BYTES = 2**30
REMEMBERED_SOURCES = 256


@dataclass
class _Connection:
    dealer: zmq.Socket[bytes]
    used: float
    unanswered_since: float | None = None


class Senders:
    """It dials each on first use, and keeps its socket in the loop's `poller` while it is open."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], poller: zmq.Poller, keys: Keys | None) -> None:
        self._context, self._poller, self._keys = context, poller, keys
        self._connections: dict[tuple[str, str], _Connection] = {}  # by the sender's address and boot id
        self._chunk_bytes: dict[str, int] = {}  # by the sender's boot id, oldest first

    def __len__(self) -> int:
        return len(self._connections)

    def ask(self, source: Source, ask: Ask) -> None:
        try:
            connection = self._connect(source)
        except (zmq.ZMQError, ValueError) as error:  # the task then times out, as if the sender were silent
            return log.warning("can't dial rank %s: %s", source.rank_id, error)
        connection.used = time.monotonic()
        connection.unanswered_since = connection.unanswered_since or connection.used
        if isinstance(ask, Pull):
            ask = structs.replace(ask, inline=False, chunk_bytes=self._chunk_bytes.get(ask.boot_id, 0))
        with suppress(zmq.Again):
            connection.dealer.send_multipart((b"", encode(ask)), zmq.NOBLOCK)

    def answers(self, ready: Container[object]) -> Iterator[Answer]:
        """One from each socket that the poller found `ready`."""
        for connection in self._connections.values():
            if connection.dealer not in ready:
                continue
            connection.used, connection.unanswered_since = time.monotonic(), None
            try:
                frames = connection.dealer.recv_multipart(zmq.NOBLOCK, copy=False)[1:]  # past the delimiter
                answer = _decode(frames[0].bytes if frames else b"")
            except zmq.Again:
                pass  # the poller woke for a message that ZMQ then dropped
            except BadMessage as error:
                log.warning("dropped a malformed answer to a pull: %r", str(error))
            else:
                yield answer

    def copied(self, source: Source, size: int, outcome: Outcome) -> None:
        """Sizes that sender's next chunks by this copy's speed. After a failure they start small again."""
        self._chunk_bytes.pop(source.boot_id, None)
        if outcome.transport:
            self._chunk_bytes[source.boot_id] = min(int(CHUNK_SECONDS * size / outcome.seconds), MAX_CHUNK_BYTES)
        if len(self._chunk_bytes) > REMEMBERED_SOURCES:
            del self._chunk_bytes[next(iter(self._chunk_bytes))]

    def prune(self, now: float) -> None:
        """Closes idle connections, and silent ones: TCP may be slow to notice that a partition has healed."""
        for key, connection in list(self._connections.items()):
            if now - connection.used > IDLE_SECONDS or now - (connection.unanswered_since or now) > SILENCE_SECONDS:
                self._close(key)

    def _connect(self, source: Source) -> _Connection:
        key = source.address, source.boot_id
        if key not in self._connections:
            for old in [old for old in self._connections if old[0] == source.address]:
                self._close(old)
            address = address_of(*split_address(source.address))
            dealer = dial(self._context, address, self._keys if source.encrypted else None)
            self._poller.register(dealer, zmq.POLLIN)
            self._connections[key] = _Connection(dealer, time.monotonic())
        return self._connections[key]

    def _close(self, key: tuple[str, str]) -> None:
        connection = self._connections.pop(key)
        self._poller.unregister(connection.dealer)
        connection.dealer.close()
