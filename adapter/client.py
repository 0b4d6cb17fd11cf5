"""The asyncio client of a rank's control socket."""

import asyncio
import itertools
import logging
from collections.abc import Callable

import zmq

from adapter.auth import Keys
from adapter.dealer import Dealer
from adapter.messages import Command, Reply
from adapter.wire import BadMessage, Decoder, encode

log = logging.getLogger("baton.adapter")
_decode = Decoder[Reply](Reply)
_serial = itertools.count()


class RankClient:
    """Calls `on_reply` with what no `call` is waiting for, and `on_hangup` as soon as the connection breaks."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: str,
        keys: Keys | None,
        on_reply: Callable[[Reply], None] = lambda reply: None,
        on_hangup: Callable[[], None] = lambda: None,
        *,
        queue: bool = False,
    ) -> None:
        self.address = address
        self._on_reply = on_reply
        self._calls: dict[str, asyncio.Future[Reply]] = {}
        self._dealer = Dealer(context, address, keys, self._take, on_hangup, queue=queue)

    def send(self, command: Command) -> None:
        """Without `queue`, drops the command if there is no connection. The lease then sees a gap, and recovers."""
        self._dealer.send(encode(command))

    async def call(self, make: Callable[[str], Command], timeout: float) -> Reply:
        """Sends the command that `make` builds around a task id. Raises TimeoutError."""
        task_id = f"call-{next(_serial)}"
        self._calls[task_id] = answer = asyncio.Future[Reply]()
        try:
            self.send(make(task_id))
            return await asyncio.wait_for(answer, timeout)
        finally:
            del self._calls[task_id]

    def close(self) -> None:
        self._dealer.close()

    def _take(self, frame: bytes) -> None:
        try:
            reply = _decode(frame)
        except BadMessage as error:
            return log.warning("%s sent a message that is not Baton's: %r", self.address, str(error))
        answer = self._calls.get(reply.task_id) if isinstance(reply.task_id, str) else None
        if answer is None:
            try:
                self._on_reply(reply)
            except Exception:  # or the frames behind this one would stay unread, since ZMQ signals them only once
                log.exception("a reply from %s could not be handled", self.address)
        elif not answer.done():
            answer.set_result(reply)
