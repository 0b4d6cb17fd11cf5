"""A ROUTER socket that speaks in typed messages."""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import zmq

from adapter.auth import Keys
from adapter.messages import Peer, Reply
from adapter.sockets import limited
from adapter.wire import BadMessage, Decoder, encode, task_id_of

T = TypeVar("T")

BURST = 64  # messages in a row, before the thread turns to its other work


class Server(Generic[T]):
    """It has a ZMQ context of its own, so that no other socket's traffic is ever ahead of its own."""

    def __init__(self, listener: int, keys: Keys | None, kind: Any) -> None:
        self.context = zmq.Context()
        self.socket = limited(self.context, zmq.ROUTER)
        self._decode = Decoder[T](kind)
        self._authenticator = keys.guard(self.socket) if keys else None
        self.socket.setsockopt(zmq.USE_FD, listener)
        self.socket.bind("tcp://127.0.0.1:*")  # ZMQ wants an address, but takes the listener as it is

    def receive(self) -> Iterator[tuple[Peer, T]]:
        """The messages that are waiting. Each bad one is answered with an error."""
        for _ in range(BURST):
            try:
                identity, *middle, body = self.socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            # A REQ socket's envelope ends with an empty frame, and may have a request id before it.
            envelope = middle[: middle.index(b"") + 1] if b"" in middle[:4] else []
            peer = (identity, *envelope)
            try:
                if len(middle) > len(envelope):
                    raise BadMessage(f"expected an empty frame and one of msgpack, got {len(middle) + 1} frames")
                message = self._decode(body)
            except BadMessage as error:
                self.send(peer, Reply(task_id_of(body), error=str(error)))
            else:
                yield peer, message

    def send(self, peer: Peer, message: object, data: Any = None) -> None:
        """Never blocks: ZMQ drops what a peer that has gone, or has stopped reading, can't take."""
        if data is None:
            self.socket.send_multipart((*peer, encode(message)))
        else:
            self.socket.send_multipart((*peer, encode(message), data), copy=False)

    def close(self) -> None:
        self.socket.close(linger=500)  # the last events of a drain are still to go out
        if self._authenticator:
            self._authenticator.stop()
        self.context.term()
