"""A DEALER without encryption, which speaks ZMQ's wire protocol (ZMTP 3.0, RFC 23) on the event loop itself.

libzmq would read on a thread of its own and then wake the loop, which costs a router more than the tokens do.
"""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from adapter.sockets import CONNECT_SECONDS, split_address
from adapter.wire import MAX_FRAME

_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_READY = b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
_LONG, _COMMAND = 2, 4  # a frame's flags
_DELIMITER_THEN_SHORT, _DELIMITER_THEN_LONG = b"\x01\x00\x00", b"\x01\x00\x02"
_REDIAL_SECONDS = 0.1  # while something is queued
_size_at = struct.Struct(">Q").unpack_from


class PlainDealer(asyncio.Protocol):
    """Without a connection, it dials again whenever it is given something to send."""

    def __init__(
        self, address: str, on_frame: Callable[[bytes], None], on_hangup: Callable[[], None], *, queue: bool
    ) -> None:
        self._host, self._port = split_address(address)
        self._on_frame, self._on_hangup = on_frame, on_hangup
        self._queue: list[bytes] | None = [] if queue else None
        self._transport: asyncio.Transport | None = None
        self._connected = self._closed = False
        self._reset()
        self._dialing = asyncio.create_task(self._dial())

    def _reset(self) -> None:
        self._greeted = self._ready = False
        self._part, self._wanted = bytearray(), len(_GREETING)  # what can't be read yet, and the length that it needs

    async def _dial(self) -> None:
        while not await self._connect() and self._queue:
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _connect(self) -> bool:
        loop, family = asyncio.get_running_loop(), socket.AF_INET6 if ":" in self._host else socket.AF_INET
        with suppress(OSError, UnicodeError):  # the latter for a name that DNS can't spell
            for *_, address in await loop.getaddrinfo(self._host, self._port, family=family, type=socket.SOCK_STREAM):
                with suppress(OSError):
                    async with asyncio.timeout(CONNECT_SECONDS):  # not for the name, which a slow DNS would never make
                        await loop.create_connection(lambda: self, str(address[0]), self._port)
                    return True
        return False

    def send(self, frame: bytes) -> None:
        if self._transport and self._ready:
            if not self._transport.is_closing():
                self._transport.write(_DELIMITER_THEN_LONG + len(frame).to_bytes(8) + frame)
            return
        if self._queue is not None:
            self._queue.append(frame)
        if not (self._connected or self._closed) and self._dialing.done():
            self._dialing = asyncio.create_task(self._dial())

    def close(self) -> None:
        self._closed = True
        self._dialing.cancel()
        self._abort()

    def _abort(self) -> None:
        if transport := self._transport:
            self._transport = None
            transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._connected = cast(asyncio.Transport, transport), True
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._transport.write(_GREETING + _READY)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport, self._connected = None, False
        self._reset()
        if not self._closed:
            self._on_hangup()

    def data_received(self, data: bytes) -> None:
        if not self._wanted and len(data) > 4 and data[3] == len(data) - 4 and data[:3] == _DELIMITER_THEN_SHORT:
            return self._on_frame(data[4:])  # nearly every read
        if self._wanted:
            self._part += data
            if len(self._part) < self._wanted:
                return
            data, self._part, self._wanted = bytes(self._part), bytearray(), 0
        at = 0
        if not self._greeted:
            if (data[0], data[9]) != (0xFF, 0x7F) or data[10] < 3 or data[12:32] != _GREETING[12:32]:
                return self._abort()  # not ZMQ, or it wants a secret
            self._greeted, at = True, len(_GREETING)
        while at < len(data) and self._transport:
            flags = data[at]
            end = start = at + (9 if flags & _LONG else 2)
            if start <= len(data):
                end += _size_at(data, at + 1)[0] if flags & _LONG else data[at + 1]
            if end - start > MAX_FRAME:
                return self._abort()
            if end > len(data):
                self._part, self._wanted = bytearray(data[at:]), end - at
                return
            if flags & _COMMAND:
                self._on_command(data[start:end])
            elif end > start:  # not the delimiter
                self._on_frame(data[start:end])
            at = end

    def _on_command(self, command: bytes) -> None:
        if not command.startswith(b"\x05READY"):
            return self._abort()  # the only other one is ERROR
        self._ready = True
        while self._queue:
            self.send(self._queue.pop(0))
