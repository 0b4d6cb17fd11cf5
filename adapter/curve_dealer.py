"""libzmq's DEALER with the cluster's keys, read from the event loop."""

import asyncio
import itertools
from collections.abc import Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

from adapter.auth import Keys
from adapter.sockets import dealer

_serial = itertools.count()
# As plain ints: arithmetic on pyzmq's enums costs more than the calls that take them.
_EVENTS, _POLLIN, _NOBLOCK, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.SNDMORE)


class CurveDealer:
    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: str,
        keys: Keys,
        on_frame: Callable[[bytes], None],
        on_hangup: Callable[[], None],
        *,
        queue: bool,
    ) -> None:
        self._on_frame, self._on_hangup = on_frame, on_hangup
        self._loop = asyncio.get_running_loop()
        # Not ZMQ's IMMEDIATE: on a hangup that discards unread messages, and aborts the process if one is half read.
        self._queue, self._connected = queue, False
        self._socket = dealer(context, address, keys)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor = self._socket.get_monitor_socket(events, f"inproc://monitor-{next(_serial)}")
        self._socket.connect(address)
        for watched, read in ((self._socket, self._read), (self._monitor, self._watch)):
            self._loop.add_reader(watched.fileno(), read)
            self._loop.call_soon(read)  # the descriptor signals only changes since the last look

    def send(self, frame: bytes) -> None:
        if not (self._connected or self._queue):
            return
        try:
            self._socket.send(b"", _NOBLOCK | _MORE)
            self._socket.send(frame, _NOBLOCK)
        except zmq.Again:
            pass
        if self._readable(self._socket):  # sending may have swallowed the descriptor's signal
            self._loop.call_soon(self._read)

    def close(self) -> None:
        self._socket.disable_monitor()
        for watched in (self._socket, self._monitor):
            self._loop.remove_reader(watched.fileno())
            watched.close(linger=0)

    @staticmethod
    def _readable(socket: zmq.Socket[bytes]) -> bool:
        return not socket.closed and bool(int(socket.get(_EVENTS)) & _POLLIN)

    def _read(self) -> None:
        socket = self._socket
        while not socket.closed:
            try:
                frame = socket.recv(_NOBLOCK) or socket.recv(_NOBLOCK)  # past the delimiter
            except zmq.Again:
                frame = b""
            if frame:
                self._on_frame(frame)
            if not self._readable(socket):
                return

    def _watch(self) -> None:
        while self._readable(self._monitor):
            event = parse_monitor_message(self._monitor.recv_multipart())["event"]
            self._connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            if not self._connected:
                self._read()  # what it said before it hung up still counts
                self._on_hangup()
