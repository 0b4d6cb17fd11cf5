"""Reads the cache of this very worker, to save blocks in host memory. A GPU's pages come down on its side stream."""

from collections.abc import Sequence

import numpy as np

from adapter.handoff import Cells
from node.handoff.pages import Buffers, Pages, Rows
from node.handoff.spans import Spans


class InProcess:
    def __init__(self, source: Pages) -> None:
        self._source = source

    def fill(self, buffers: Buffers, pages: Sequence[int], cells: Cells, ticket: bytes) -> None:
        sources = self._source.sending(pages, cells).views(cells)
        targets = buffers.views(cells)
        pieces = (piece for view in sources for piece in np.asarray(view).reshape(-1, len(targets[0])))
        for target, piece in zip(targets, pieces, strict=True):
            np.copyto(np.asarray(target), piece)  # numpy lets go of the GIL, and a memoryview doesn't

    def fill_spans(self, buffer: Rows, spans: Spans, ticket: bytes) -> None:
        with self._source.copying():
            data = self._source.download(self._source.gather_spans(spans))
        np.copyto(buffer, data)

    def close(self) -> None:
        pass
