"""Reads spans from a sender of an older release, which serves only whole pages over TCP."""

from collections.abc import Callable, Sequence

import numpy as np

from adapter.handoff import Cells
from node.handoff.pages import Buffers, Rows
from node.handoff.spans import Spans
from node.handoff.transports.host_path import PIECE_BYTES, Connection


class WholePages:
    def __init__(self, connect: Callable[[], Connection], theirs: Cells, page_bytes: int) -> None:
        self._connection, self._theirs, self._page_bytes = connect(), theirs, page_bytes

    def fill(self, buffers: Buffers, pages: Sequence[int], cells: Cells, ticket: bytes) -> None:
        self._connection.fill(buffers, pages, cells, ticket)

    def fill_spans(self, buffer: Rows, spans: Spans, ticket: bytes) -> None:
        page_of, offsets = np.divmod(spans.starts, self._page_bytes)
        pages, row_of = np.unique(page_of, return_inverse=True)
        rows, at_once = np.empty((len(pages), self._page_bytes), np.uint8), max(1, PIECE_BYTES // self._page_bytes)
        for some in (slice(at, at + at_once) for at in range(0, len(pages), at_once)):
            self.fill(Buffers(rows[some], self._theirs), pages[some].tolist(), self._theirs, ticket)
        np.concatenate(Spans(row_of * self._page_bytes + offsets, spans.sizes).views(rows), out=buffer)

    def close(self) -> None:
        self._connection.close()
