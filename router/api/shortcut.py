"""The short way from a token to its socket, for the many tokens that only add whole characters to a stream.

A router wakes once a step with cold caches, so a token costs about as much as the code and objects that it touches.
"""

from collections.abc import Callable
from typing import Any

from adapter.results import Result, Token
from router.api.choice import Choice
from router.api.sse import EventStream
from router.api.writer import Writer
from router.request import End, Outlet


class Shortcut:
    """Stands in front of `long_way`, and sends the very bytes that it would."""

    __slots__ = ("_choice", "_head", "_left", "_long_way", "_quoted", "_stream", "_tail", "_writer")

    def __init__(
        self, choice: Choice, writer: Writer, stream: EventStream[Any], long_way: Callable[[Result | End], None]
    ) -> None:
        self._choice, self._writer, self._stream, self._long_way = choice, writer, stream, long_way
        self._quoted = choice.quoted
        self._head = self._tail = b""
        self._left = 0  # tokens that may go this way

    def deliver(self, result: Result | End) -> None:
        stream = self._stream
        if (
            type(result) is Token
            and stream.direct
            and (self._left or self._open())
            and 0 <= result.id < len(self._quoted)
            and (text := self._quoted[result.id])
        ):
            self._left -= 1
            self._choice.count += 1
            return stream.write(self._head + text + self._tail)
        self._left = 0
        self._long_way(result)

    def _open(self) -> int:
        if around := self._writer.around_text():
            self._left, (self._head, self._tail) = self._choice.plain_run(), around
        return self._left

    def outlet(self) -> Outlet | None:
        if not ((transport := self._stream.direct) and (self._left or self._open())):
            return None
        return Outlet(self._left, self._quoted, transport, self._head, self._tail, self._on_sent)

    def _on_sent(self, count: int) -> None:
        self._left -= count
        self._choice.count += count
        self._stream.wrote()
