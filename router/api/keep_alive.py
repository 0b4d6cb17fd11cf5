"""Wakes the streams that have been silent for too long. One timer serves them all, which spares each request one."""

import asyncio
from time import monotonic
from typing import Protocol

SLACK = 0.1  # the share of `seconds` by which a stream may be woken late, so that many streams make few rounds


class Stream(Protocol):
    last_write: float

    def wake(self) -> None: ...


class KeepAlive:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._streams: set[Stream] = set()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, stream: Stream) -> None:
        self._streams.add(stream)
        self._timer = self._timer or asyncio.get_running_loop().call_later(self.seconds, self._ring)

    def remove(self, stream: Stream) -> None:
        self._streams.remove(stream)

    def _ring(self) -> None:
        now, wait, self._timer = monotonic(), self.seconds, None
        for stream in self._streams:
            if (left := stream.last_write + self.seconds - now) > 0:
                wait = min(wait, left)
            else:
                stream.wake()
        if self._streams:
            self._timer = asyncio.get_running_loop().call_later(max(wait, SLACK * self.seconds), self._ring)
