"""Serves a worker's pages to its peers' streams, each on a thread of its own."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from adapter.auth import Keys
from adapter.handoff import Read, ReadSpans, Served
from adapter.wire import Decoder
from node.handoff.spans import Spans
from node.handoff.state import SILENCE_SECONDS
from node.handoff.store import Store
from node.handoff.transports.stream import Channel
from node.handoff.transports.transport import IDLE_SECONDS

log = logging.getLogger("baton.handoff")

MAX_STREAMS = 512  # a peer that is turned away uses the streams that it has, or else the handoff socket
_decode = Decoder[Read | ReadSpans](Read | ReadSpans)


class StreamServer:
    def __init__(self, store: Store, keys: Keys | None, may_read: Callable[[Read | ReadSpans], bool]) -> None:
        self._store, self._may_read = store, may_read
        self._keys = keys
        self._room = threading.Semaphore(MAX_STREAMS)

    def start(self) -> None:
        self._store.listener.setblocking(True)
        threading.Thread(target=self._accept, name="streams", daemon=True).start()

    def _accept(self) -> None:
        listener = self._store.listener
        while listener.fileno() >= 0:
            try:
                connected, _ = listener.accept()
            except OSError as error:  # no file descriptor is left, or the client has gone
                log.debug("can't accept a stream: %s", error)
                time.sleep(0.1)
                continue
            if self._room.acquire(blocking=False):
                threading.Thread(target=self._serve, args=[connected], name="stream", daemon=True).start()
            else:
                connected.close()

    def _serve(self, connected: socket.socket) -> None:
        connected.settimeout(SILENCE_SECONDS)
        try:
            with (
                connected,
                suppress(ValueError, OSError),
                closing(Channel(connected, self._keys, server=True)) as channel,
            ):
                channel.wire.set_timeout(2 * IDLE_SECONDS)  # by when the receiver has given the connection up
                channel.send(self._store.boot_id)
                while self._answer(channel, channel.receive(_decode)):
                    pass
        finally:
            self._room.release()

    def _answer(self, channel: Channel, read: Read | ReadSpans) -> bool:
        try:
            if not self._may_read(read):
                raise ValueError("that ticket is not for this boot")
            if isinstance(read, ReadSpans):
                views = [self._store.read_spans(Spans.decode(read.spans)).data]
            else:
                self._store.check(read.blocks, read.cells)
                views = self._store.pages.sending(read.blocks, read.cells).views(read.cells)
        except ValueError as error:
            channel.send(Served(error=str(error)))
            return False
        channel.serve(views)
        return True
