"""A rank's cache as the transports see it: one row of bytes for each block.

On a GPU, copies go through pinned memory on a stream of their own, so they never queue behind a step. The host keeps
the two streams in order: the scheduler hands over a block for reading only when no unfinished step writes it, and for
writing only when no unfinished step uses it; and a copy has ended by the time its method returns.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

Rows = NDArray[np.uint8]  # [blocks, block bytes]


class Pages:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self.block_bytes = tensor.shape[1]
        # numpy copies on the calling thread alone, where torch would start a second thread pool.
        self.host: Rows | None = tensor.numpy() if tensor.is_cpu else None
        self._stream = torch.cuda.Stream(tensor.device) if tensor.is_cuda else None
        self._committed: set[int] = set()

    def fresh(self, blocks: Sequence[int]) -> list[int]:
        """The blocks that may not be faulted in yet. A cache in main memory gets each page at its first use."""
        return [] if self.host is None else [block for block in blocks if block not in self._committed]

    def commit(self, block: int) -> None:
        """Faults the block in by reading it, which is safe for any block. Reads all of it, so numpy drops the GIL."""
        assert self.host is not None
        self.host[block].max()
        self._committed.add(block)

    def read(self, blocks: Sequence[int]) -> Rows:
        if self.host is not None:
            return self.host.take(blocks, axis=0)
        staged = self._staging(len(blocks))
        self._copy(zip(staged, (self._tensor[block] for block in blocks), strict=True))
        return staged.numpy()

    def write(self, blocks: Sequence[int], rows: Rows) -> None:
        if self.host is None:
            for target, row in zip(self.targets(blocks), rows, strict=True):
                target[:] = row
            return
        for block, row in zip(blocks, rows, strict=True):
            self.host[block] = row

    def targets(self, blocks: Sequence[int]) -> Iterator[Rows]:
        """A buffer to fill for each block. The contents are in the cache once the iterator is exhausted."""
        if self.host is not None:
            yield from (self.host[block] for block in blocks)
            return
        staged = self._staging(len(blocks))
        yield from staged.numpy()
        self._copy(zip((self._tensor[block] for block in blocks), staged, strict=True))

    def _staging(self, blocks: int) -> torch.Tensor:
        torch.cuda.set_device(self._tensor.device)  # a new thread starts on GPU 0, and would make a context there
        return torch.empty(blocks, self.block_bytes, dtype=torch.uint8, pin_memory=True)

    def _copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Copies block by block, which needs no kernel and no extra GPU memory."""
        assert self._stream is not None
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        self._stream.synchronize()
