"""A transport through main memory, over several connections at once.

Each connection takes the next piece of a chunk when it is free. So while one waits for a round trip, or for its piece
to pass between the GPU and a pinned buffer, the others keep the link busy.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Protocol

import numpy as np
import torch

from adapter.handoff import Cells
from node.handoff.pages import Buffers, Pages, Rows
from node.handoff.pieces import overlap
from node.handoff.spans import Spans
from node.handoff.transports.transport import IDLE_SECONDS, Transport

CONNECTIONS = 4
PIECE_BYTES = 4 * 2**20
PIECE_SPANS = 2**14  # keeps the message that asks for them small


class Connection(Protocol):
    def fill(self, buffers: Buffers, pages: Sequence[int], cells: Cells, ticket: bytes) -> None:
        """Writes these cells of the peer's pages into the buffers."""

    def fill_spans(self, buffer: Rows, spans: Spans, ticket: bytes) -> None:
        """Writes these bytes of the peer's cache into the buffer, end to end."""

    def close(self) -> None: ...


_Pieces = deque[Callable[[Connection], None]]  # each copies its piece over the connection that it is given


class HostPath(Transport):
    def __init__(self, name: str, ours: Pages, theirs: Cells, connect: Callable[[], Connection]) -> None:
        """Makes the first connection now, and the others when a chunk has pieces for them."""
        self.name, self._ours, self._connect = name, ours, connect
        self._cells = overlap(theirs, ours.cells)
        self._free = [(connect(), time.monotonic())]  # each with the time of its last use
        self._threads = ThreadPoolExecutor(CONNECTIONS - 1, "fetch")

    def read(self, pages: Sequence[int], into: Sequence[int], ticket: bytes) -> None:
        step = max(1, PIECE_BYTES // (self._cells.count * self._ours.cell_bytes))

        def copy(some: slice, connection: Connection) -> None:
            with self._ours.receiving(into[some], self._cells) as buffers:
                connection.fill(buffers, pages[some], self._cells, ticket)

        self._copy(deque(partial(copy, slice(at, at + step)) for at in range(0, len(pages), step)))

    def read_spans(self, sources: Spans, targets: Spans, ticket: bytes) -> None:
        def copy(some: slice, connection: Connection) -> None:
            connection.fill_spans(buffer := np.empty(sources.pick(some).nbytes, np.uint8), sources.pick(some), ticket)
            with self._ours.copying():
                self._ours.scatter_spans(targets.pick(some), torch.from_numpy(buffer))

        self._copy(deque(partial(copy, some) for some in sources.pieces(PIECE_BYTES, PIECE_SPANS)))

    def _copy(self, pieces: _Pieces) -> None:
        first = self._take()
        others = [self._threads.submit(self._help, pieces) for _ in range(min(len(pieces), CONNECTIONS) - 1)]
        try:
            self._work(first, pieces)
        finally:
            wait(others)
        for other in others:
            other.result()

    def _help(self, pieces: _Pieces) -> None:
        try:
            connection = self._take()
        except OSError:
            return  # the other connections take its pieces
        self._work(connection, pieces)

    def _work(self, connection: Connection, pieces: _Pieces) -> None:
        try:
            while True:
                try:
                    copy = pieces.popleft()
                except IndexError:
                    break
                copy(connection)
        except BaseException:
            pieces.clear()
            connection.close()
            raise
        self._free.append((connection, time.monotonic()))

    def _take(self) -> Connection:
        with suppress(IndexError):
            while True:
                connection, used = self._free.pop()
                if time.monotonic() - used < IDLE_SECONDS:
                    return connection
                connection.close()  # the peer is about to, or has
        return self._connect()

    def close(self) -> None:
        self._threads.shutdown()
        while self._free:
            self._free.pop()[0].close()
