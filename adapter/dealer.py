"""A ZMQ DEALER that is read from the asyncio loop, and that says when its connection breaks."""

import asyncio
import itertools
import random
import socket
from collections.abc import Callable
from contextlib import suppress

import zmq
from zmq.utils.monitor import parse_monitor_message

from adapter.addresses import address_of, split_address
from adapter.auth import Keys
from adapter.sockets import dealer

LOOKUP_SECONDS = 0.5  # between tries at a name that has no address

_serial = itertools.count()
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)  # arithmetic on pyzmq's enums is slow


class Dealer:
    """Unlike `zmq.asyncio`, it calls back at once, so the last frames always come before the hangup that follows."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: str,
        keys: Keys | None,
        on_frame: Callable[[bytes], None],
        on_hangup: Callable[[], None],
        *,
        queue: bool,
    ) -> None:
        """With `queue`, frames wait for a connection. Otherwise they are dropped while there is none."""
        self._on_frame, self._on_hangup = on_frame, on_hangup
        self._loop = asyncio.get_running_loop()
        self._queue: list[bytes] | None = [] if queue else None
        # Not ZMQ's IMMEDIATE: on a hangup that discards unread messages, and aborts the process if one is half read.
        self._connected = False
        self._socket = dealer(context, address, keys)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor = self._socket.get_monitor_socket(events, f"inproc://monitor-{next(_serial)}")
        self._connecting = asyncio.create_task(self._connect(*split_address(address)))
        for watched, read in ((self._socket, self._read), (self._monitor, self._read_monitor)):
            self._loop.add_reader(watched.fileno(), read)
            self._loop.call_soon(read)  # ZMQ's descriptors are edge-triggered

    async def _connect(self, host: str, port: int) -> None:
        """ZMQ would look a name up on its one I/O thread, where a slow DNS server would stall every other rank too."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        while True:
            with suppress(OSError, UnicodeError):  # the latter for a name that DNS can't spell
                found = await self._loop.getaddrinfo(host, port, family=family, type=socket.SOCK_STREAM)
                self._socket.connect(address_of(str(random.choice(found)[4][0]), port))
                return
            await asyncio.sleep(LOOKUP_SECONDS)

    def send(self, frame: bytes) -> None:
        if self._connected:
            with suppress(zmq.Again):
                self._socket.send_multipart((b"", frame), zmq.NOBLOCK)
            if _readable(self._socket):  # sending may have consumed the descriptor's edge
                self._loop.call_soon(self._read)
        elif self._queue is not None:
            self._queue.append(frame)

    def close(self) -> None:
        self._connecting.cancel()
        self._socket.disable_monitor()
        for watched in (self._socket, self._monitor):
            self._loop.remove_reader(watched.fileno())
            watched.close(linger=0)

    def _read(self) -> None:
        while _readable(self._socket):
            if frame := self._socket.recv(zmq.NOBLOCK):  # an empty one is the envelope's delimiter
                self._on_frame(frame)

    def _read_monitor(self) -> None:
        while _readable(self._monitor):
            event = parse_monitor_message(self._monitor.recv_multipart())["event"]
            self._connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            while self._connected and self._queue:
                self.send(self._queue.pop(0))
            if not self._connected:
                self._read()  # what the peer said before it hung up still counts
                self._on_hangup()


def _readable(watched: zmq.Socket[bytes]) -> bool:
    return not watched.closed and bool(int(watched.get(_EVENTS)) & _POLLIN)
