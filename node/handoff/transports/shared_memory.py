"""Reads the blocks of a peer on the same host straight from its cache."""

import os
from collections.abc import Sequence

import numpy as np

from adapter.handoff import Shard
from node.handoff.pieces import runs
from node.handoff.store import Destination


class SharedMemory:
    """Reads the sender's cache with `pread`. Unlike a mapping, that takes no page faults on either side."""

    name = "shm"

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def read(self, shard: Shard, blocks: Sequence[int], destination: Destination) -> None:
        store = destination.store
        found = runs(shard.cells, store.shard.cells, store.cell_bytes)
        first, end = found[0].source, found[-1].source + found[-1].size
        # One system call per block, since each must retake the GIL. Other workers' heads are read into `dropped`.
        dropped = np.empty(end - first, np.uint8).data
        for row, block in zip(destination.rows(), blocks, strict=True):
            buffers, at = [], first
            for source, target, size in found:
                buffers += [dropped[: source - at], row.data[target : target + size]]
                at = source + size
            if os.preadv(self._fd, buffers, block * shard.cells.count * store.cell_bytes + first) != end - first:
                raise ValueError(f"the sender has no block {block}")

    def close(self) -> None:
        os.close(self._fd)
