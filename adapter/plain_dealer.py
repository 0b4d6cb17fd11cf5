"""A DEALER without encryption, which speaks ZMQ's wire protocol (ZMTP 3.0, RFC 23) on the event loop itself.

libzmq would read on a thread of its own and then wake the loop, which costs a router more than the tokens do.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from adapter.sockets import CONNECT_SECONDS, split_address
from adapter.wire import MAX_FRAME

_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_READY = b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
_LONG, _COMMAND = 2, 4  # a frame's flags
_DELIMITER_THEN_LONG = b"\x01\x00\x02"


class PlainDealer(asyncio.Protocol):
    """Without a connection, it dials again whenever it is given something to send."""

    def __init__(
        self, address: str, on_frame: Callable[[bytes], None], on_hangup: Callable[[], None], *, queue: bool
    ) -> None:
        self._host, self._port = split_address(address)
        self._on_frame, self._on_hangup = on_frame, on_hangup
        self._queue: list[bytes] | None = [] if queue else None
        self._transport: asyncio.Transport | None = None
        self._unread = bytearray()
        self._greeted = self._ready = self._closed = False
        self._dialing = asyncio.create_task(self._dial())

    async def _dial(self) -> None:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        with suppress(OSError, UnicodeError):  # the latter for a name that DNS can't spell
            async with asyncio.timeout(CONNECT_SECONDS):
                await asyncio.get_running_loop().create_connection(lambda: self, self._host, self._port, family=family)

    def send(self, frame: bytes) -> None:
        if self._transport and self._ready:
            if not self._transport.is_closing():
                self._transport.write(_DELIMITER_THEN_LONG + len(frame).to_bytes(8) + frame)
            return
        if self._queue is not None:
            self._queue.append(frame)
        if not (self._transport or self._closed) and self._dialing.done():
            self._dialing = asyncio.create_task(self._dial())

    def close(self) -> None:
        self._closed = True
        self._dialing.cancel()
        self._abort()

    def _abort(self) -> None:
        self._unread.clear()
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._transport.write(_GREETING + _READY)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport, self._greeted, self._ready = None, False, False
        self._unread.clear()
        if not self._closed:
            self._on_hangup()

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        if not self._greeted:
            if len(unread) < len(_GREETING):
                return
            if (unread[0], unread[9]) != (0xFF, 0x7F) or unread[10] < 3 or unread[12:32] != _GREETING[12:32]:
                return self._abort()  # not ZMQ, or it wants a secret
            self._greeted = True
            del unread[: len(_GREETING)]
        while len(unread) >= 2:
            flags = unread[0]
            start = 9 if flags & _LONG else 2
            end = start + int.from_bytes(unread[1:start])  # from part of a size: too small, but past what has come
            if end - start > MAX_FRAME:
                return self._abort()
            if len(unread) < end:
                return
            frame = bytes(unread[start:end])
            del unread[:end]
            if flags & _COMMAND:
                self._on_command(frame)
            elif frame:  # not the delimiter
                self._on_frame(frame)

    def _on_command(self, command: bytes) -> None:
        if not command.startswith(b"\x05READY"):
            return self._abort()  # the only other one is ERROR
        self._ready = True
        while self._queue:
            self.send(self._queue.pop(0))
