"""A queue into a thread that sleeps in `zmq.Poller`."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self.fd, self._wakeup_fd = os.pipe()
        for end in (self.fd, self._wakeup_fd):
            os.set_blocking(end, False)

    def put(self, items: Iterable[T]) -> None:
        self._items.extend(items)
        with suppress(BlockingIOError):  # the pipe is full, so the reader will wake anyway
            os.write(self._wakeup_fd, b".")

    def take(self) -> Iterator[T]:
        with suppress(BlockingIOError):
            os.read(self.fd, 4096)
        while self._items:
            yield self._items.popleft()
