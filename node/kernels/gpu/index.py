"""A batch as a GPU kernel reads it: one int32 array, which takes a single copy to the device."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from node.cache.kv_cache import KvCache
from node.kernels.batch import Batch, DeviceTokens
from node.kernels.device import upload

PAD_BLOCK = -1  # the block of a padding token, whose key and value are not stored


class Index(NamedTuple):
    """A piece is some tokens of one row: (index of the first, count, position of the first, offset in `tables`)."""

    singles: Tensor  # [pieces, 4]: the one-token rows. Padding has a count of 0, and so reads no page.
    runs: Tensor  # [pieces, 4]: the longer rows, cut into pieces of at most `run_length` tokens
    positions: Tensor  # [tokens]
    blocks: Tensor  # [tokens]: where each token's key and value go
    tables: Tensor  # the rows' block tables, end to end. Last, so that their growth moves no other field.

    @classmethod
    def over(cls, packed: Tensor, singles: int, runs: int, tokens: int) -> "Index":
        sizes = [4 * singles, 4 * runs, tokens, tokens]
        parts = packed.split([*sizes, len(packed) - sum(sizes)])
        return cls(parts[0].view(singles, 4), parts[1].view(runs, 4), *parts[2:])

    @classmethod
    def of(cls, batch: Batch, cache: KvCache, run_length: int) -> "Index":
        packed, singles, runs = pack_index(batch, cache, run_length)
        return cls.over(upload(packed, cache.device), singles, runs, len(batch))


def pack_index(batch: Batch, cache: KvCache, run_length: int, padding: int = 0) -> tuple[NDArray[np.int32], int, int]:
    """The array, with the numbers of its singles and its runs. Every block in it is checked: kernels trust them."""
    size = cache.shape.block_size
    singles: list[int] = []
    runs: list[int] = []
    blocks: list[int] = []
    tables: list[int] = []
    for span, table in zip(batch.spans, batch.tables(size, cache.blocks), strict=True):
        if span.length == 1:
            singles += span.first, 1, span.start, len(tables)
        else:
            for at in range(0, span.length, run_length):
                runs += span.first + at, min(run_length, span.length - at), span.start + at, len(tables)
        blocks += [table[position // size] for position in range(span.start, span.end)]
        tables += table
    for token in range(len(batch), len(batch) + padding):
        singles += token, 0, 0, 0
    packed = [*singles, *runs, *batch.positions, *[0] * padding, *blocks, *[PAD_BLOCK] * padding, *tables]
    return np.array(packed, np.int32), len(singles) // 4, len(runs) // 4


class StaticBatch(Batch):
    """A decode batch for a CUDA graph: kernels read its contents from device buffers at each replay."""

    def __init__(self, ids: Tensor, index: Index, context_length: int) -> None:
        # A replay may have any position, so the model must size its rotary table for the last one.
        super().__init__([([0], context_length - 1, ())] * len(ids))
        self.tokens = DeviceTokens(ids)
        self.index = index

    def section(self, number: int) -> Batch:
        if number:
            raise ValueError(f"A CUDA graph has block tables for section 0 only. Run section {number} without one.")
        return self
