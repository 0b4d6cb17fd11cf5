"""A rank's handoff thread: it serves the handoff socket, dials other ranks, and copies their blocks."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import zmq
from msgspec import structs

from adapter.auth import Keys
from adapter.messages import Source
from adapter.server import Server
from adapter.sockets import address_of, dial, split_address
from adapter.wire import BadMessage, Decoder, encode
from node.handoff.exchange import SILENCE_SECONDS, Copy, SendAnswer, SendAsk
from node.handoff.messages import Answer, Ask, Chunk, Hello, Pull
from node.handoff.pages import Pages
from node.handoff.transports import Transport, fastest
from node.hub import Hub
from node.settings import Transport as Choice

log = logging.getLogger("baton.handoff")
_decode = Decoder[Answer](Answer)

IDLE_SECONDS = 30.0  # then a link is closed, since an open one keeps a dead peer's memory alive


@dataclass
class _Link:
    dealer: zmq.Socket[bytes]
    transport: Transport
    used: float
    unanswered_since: float | None = None


class Courier:
    def __init__(
        self, hub: Hub, server: Server[Ask | Hello], pages: Pages | None, keys: Keys | None, choice: Choice
    ) -> None:
        self._hub, self._server, self._pages, self._keys, self._choice = hub, server, pages, keys, choice
        self._links: dict[tuple[str, str], _Link] = {}  # by the peer's address and boot id
        self._poller = zmq.Poller()

    def run(self) -> NoReturn:
        self._poller.register(self._server.socket, zmq.POLLIN)
        self._poller.register(self._hub.effects.fd, zmq.POLLIN)
        while True:
            ready = dict(self._poller.poll(1000 if self._links else None))
            if self._server.socket in ready:
                self._serve()
            for link in self._links.values():
                if link.dealer in ready:
                    self._listen(link)
            for effect in self._hub.effects.take():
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
            if isinstance(message, Hello):
                self._server.send(peer, message)
            else:
                with self._hub.turn() as (core, now):
                    core.exchange.on_ask(peer, message, now)

    def _answer(self, effect: SendAnswer) -> None:
        answer, data = effect.answer, None
        if isinstance(answer, Chunk) and answer.blocks and effect.inline and self._pages:
            data = self._pages.read(answer.blocks)
        self._server.send(effect.peer, answer, data)

    def _ask(self, effect: SendAsk) -> None:
        # A failure here shows as silence, which the exchange times out.
        with suppress(zmq.ZMQError, ValueError):
            link, ask = self._link(effect.source), effect.ask
            link.used = time.monotonic()
            link.unanswered_since = link.unanswered_since or link.used
            if isinstance(ask, Pull):
                ask = structs.replace(ask, inline=link.transport.inline)
            link.dealer.send_multipart((b"", encode(ask)), zmq.NOBLOCK)

    def _listen(self, link: _Link) -> None:
        link.used, link.unanswered_since = time.monotonic(), None
        # It raises if a frame is missing, or if the poller woke for a message that ZMQ then dropped.
        with suppress(BadMessage, ValueError, zmq.Again):
            _, body, *data = link.dealer.recv_multipart(zmq.NOBLOCK, copy=False)
            answer = _decode(body.bytes)
            with self._hub.turn() as (core, now):
                core.exchange.on_answer(answer, data[0].buffer if data else None, now)

    def _copy(self, copy: Copy) -> None:
        assert self._pages is not None
        used = None
        try:
            transport = self._link(copy.intake.source).transport
            transport.copy(copy, self._pages)
            used = transport.name
        except (ValueError, OSError) as error:
            log.warning("can't copy from rank %s: %s", copy.intake.source.rank_id, error)
        with self._hub.turn() as (core, now):
            core.exchange.copied(copy, used, now)

    def _link(self, source: Source) -> _Link:
        key = source.address, source.boot_id
        if key not in self._links:
            for old in [old for old in self._links if old[0] == source.address]:
                self._close(old)
            address = address_of(*split_address(source.address))
            dealer = dial(self._server.context, address, self._keys if source.encrypted else None)
            self._poller.register(dealer, zmq.POLLIN)
            self._links[key] = _Link(dealer, fastest(source, self._choice), time.monotonic())
            log.debug("pulling from rank %s over %s", source.rank_id, self._links[key].transport.name)
        return self._links[key]

    def _prune(self) -> None:
        """A link that has gone silent is dialled afresh too: TCP may be slow to notice that a partition has healed."""
        now = time.monotonic()
        for key, link in list(self._links.items()):
            if now - link.used > IDLE_SECONDS or now - (link.unanswered_since or now) > SILENCE_SECONDS:
                self._close(key)

    def _close(self, key: tuple[str, str]) -> None:
        link = self._links.pop(key)
        self._poller.unregister(link.dealer)
        link.dealer.close()
        link.transport.close()
