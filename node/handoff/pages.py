"""A rank's cache as the transports see it: one row of bytes for each block."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

Rows = NDArray[np.uint8]  # [blocks, block bytes]


class Pages:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self.block_bytes = tensor.shape[1]
        # numpy copies on the calling thread alone, where torch would wake a second team of threads.
        self.host: Rows | None = tensor.numpy() if tensor.is_cpu else None

    def read(self, blocks: Sequence[int]) -> Rows:
        return self._tensor[list(blocks)].cpu().numpy() if self.host is None else self.host.take(blocks, axis=0)

    def write(self, blocks: Sequence[int], rows: Rows) -> None:
        if self.host is None:
            self._tensor[list(blocks)] = torch.tensor(rows).to(self._tensor.device)
            return
        for block, row in zip(blocks, rows, strict=True):
            self.host[block] = row

    def targets(self, blocks: Sequence[int]) -> Iterator[Rows]:
        """A buffer to fill for each block. What is in them is in the cache once the iterator is exhausted."""
        if self.host is not None:
            yield from (self.host[block] for block in blocks)
            return
        staged = np.empty((len(blocks), self.block_bytes), np.uint8)
        yield from staged
        self.write(blocks, staged)
