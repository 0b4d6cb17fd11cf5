"""Reads the blocks of a peer on the same host straight from its cache."""

import os
from collections.abc import Sequence

import numpy as np

from adapter.handoff import Cells
from adapter.payload import Segment
from node.cache import memory
from node.handoff.pages import Buffers, Rows
from node.handoff.pieces import runs
from node.handoff.spans import Spans


class SharedMemory:
    """Reads the sender's cache with `pread`. Unlike a mapping, that takes no page faults on either side."""

    def __init__(self, theirs: Cells, segment: Segment, boot_id: str) -> None:
        self._theirs, self._fd = theirs, memory.open_peer(segment, boot_id)

    def fill(self, buffers: Buffers, pages: Sequence[int], cells: Cells, ticket: bytes) -> None:
        found = runs(self._theirs, buffers.cells, buffers.cell_bytes)
        first, end = found[0].source, found[-1].source + found[-1].size
        # One system call per block, since each must retake the GIL. Other workers' heads are read into `dropped`.
        dropped = np.empty(end - first, np.uint8).data
        for row, page in zip(buffers.rows, pages, strict=True):
            views, at = [], first
            for source, target, size in found:
                views += [dropped[: source - at], row.data[target : target + size]]
                at = source + size
            if os.preadv(self._fd, views, page * self._theirs.count * buffers.cell_bytes + first) != end - first:
                raise ValueError(f"the sender has no block {page}")

    def fill_spans(self, buffer: Rows, spans: Spans, ticket: bytes) -> None:
        at = 0
        for start, size in zip(spans.starts.tolist(), spans.sizes.tolist(), strict=True):
            if os.preadv(self._fd, [buffer.data[at : at + size]], start) != size:
                raise ValueError(f"the sender's cache ends before byte {start + size}")
            at += size

    def close(self) -> None:
        os.close(self._fd)
