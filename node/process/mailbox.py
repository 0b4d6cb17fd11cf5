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
        self.fd, self._bell = os.pipe()
        for end in (self.fd, self._bell):
            os.set_blocking(end, False)

    def put(self, items: Iterable[T]) -> None:
        self._items.extend(items)
        with suppress(BlockingIOError):  # it has been rung enough
            os.write(self._bell, b".")

    def take(self) -> Iterator[T]:
        with suppress(BlockingIOError):
            os.read(self.fd, 4096)
        while self._items:
            yield self._items.popleft()
