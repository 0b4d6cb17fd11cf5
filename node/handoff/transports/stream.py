"""A TCP connection, plain or encrypted, that carries pages straight between two workers' buffers.

The sender greets with its boot id. Then the receiver sends `Read`s, and each is answered with `Served` and the bytes.
A message is its length in four bytes, and then msgpack.
"""

import socket
from collections.abc import Sequence
from typing import TypeVar

from adapter.auth import Keys
from adapter.handoff import Cells, Read, ReadSpans, Served
from adapter.wire import BadMessage, Decoder, encode
from node.handoff.pages import Buffers, Rows
from node.handoff.spans import Spans
from node.handoff.state import SILENCE_SECONDS
from node.handoff.transports.wire import Views, Wire

T = TypeVar("T")

CONNECT_SECONDS = 1.5  # enough for one lost packet; a firewall that drops them all delays a peer's first handoff
_LENGTH_BYTES = 4
_MAX_MESSAGE_BYTES = 2**20
_ALIGNMENT = 64  # a cache line
_decode_greeting, _decode_served = Decoder[str](str), Decoder[Served](Served)


class Channel:
    """Either end. Its methods raise OSError when the other end goes or is silent, and ValueError for a bad message."""

    def __init__(self, connected: socket.socket, keys: Keys | None, *, server: bool) -> None:
        """Takes the socket over."""
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if keys is None:
            self.wire = Wire(connected)
        else:
            from node.handoff.transports.sealing import SealedWire  # only a cluster with a secret needs its library

            self.wire = SealedWire(connected, keys, server=server)

    def serve(self, views: Views) -> None:
        """Pads the message before the bytes, so that they lie in the kernel's buffers as aligned as in the cache.

        A Zen 3 copies at about half speed to an address that is 1 to 31 bytes further into its page than the source.
        """
        size = sum(map(len, views))
        shortest = _LENGTH_BYTES + len(encode(Served(size, padding=bytes(1))))
        self.send(Served(size, padding=bytes(1 + -shortest % _ALIGNMENT)), views)

    def send(self, message: object, views: Views = ()) -> None:
        body = encode(message)
        self.wire.send([memoryview(len(body).to_bytes(_LENGTH_BYTES))], [memoryview(body)], *[views] if views else [])

    def receive(self, decode: Decoder[T]) -> T:
        self.wire.receive_into([length := memoryview(bytearray(_LENGTH_BYTES))])
        if not 0 < (size := int.from_bytes(length)) <= _MAX_MESSAGE_BYTES:
            raise ValueError(f"a message announces {size} bytes")
        self.wire.receive_into([body := memoryview(bytearray(size))])
        try:
            return decode(bytes(body))
        except BadMessage as error:
            raise ValueError(str(error)) from None

    def close(self) -> None:
        self.wire.close()


class Stream:
    """The receiver's end."""

    def __init__(self, host: str, port: int, boot_id: str, keys: Keys | None) -> None:
        self._channel = Channel(socket.create_connection((host, port), CONNECT_SECONDS), keys, server=False)
        try:
            self._channel.wire.set_timeout(CONNECT_SECONDS)
            # Behind a port mapping, the port may be another's, who must not be shown the ticket.
            if self._channel.receive(_decode_greeting) != boot_id:
                raise ValueError(f"another worker listens on {host} port {port}")
        except (ValueError, OSError):
            self.close()
            raise
        self._channel.wire.set_timeout(SILENCE_SECONDS)

    def fill(self, buffers: Buffers, pages: Sequence[int], cells: Cells, ticket: bytes) -> None:
        self._ask(Read(ticket, list(pages), cells, raw=True), buffers.views(cells))

    def fill_spans(self, buffer: Rows, spans: Spans, ticket: bytes) -> None:
        self._ask(ReadSpans(ticket, spans.encode()), [buffer.data])

    def _ask(self, read: Read | ReadSpans, views: Views) -> None:
        self._channel.send(read)
        served = self._channel.receive(_decode_served)
        if served.error or served.size != sum(map(len, views)):
            raise ValueError(served.error or f"{served.size} bytes come for {sum(map(len, views))}")
        self._channel.wire.receive_into(views)

    def close(self) -> None:
        self._channel.close()
