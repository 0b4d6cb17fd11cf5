"""Launches one layer's attention: the write to the cache, then the rows of several tokens, then those of one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from node.cache.kv_cache import KvCache
from node.kernels.batch import Batch
from node.kernels.gpu import pieces
from node.kernels.gpu.launch import TRITON_TYPES, Gpu, as_bits, dense, power_of_two, rows, weight_and_eps
from node.kernels.gpu.programs import attention
from node.kernels.interface import Rotary
from node.kernels.stripe import Partial, Stripe

NO_WINDOW = 2**30  # a sliding window longer than any context
LEAST_SIDE = 16  # of a product on tensor cores
# A tile's most elements and rows. They fit the smallest GPU's 99 KiB of shared memory.
QUERY_TILE, KEY_TILE = (2**14, 128), (2**13, 64)
WAVES = 4  # the spare pieces give each of the GPU's processors this many programs
MERGED_AT_ONCE = 16


class Scores(NamedTuple):
    """How a layer scores its keys."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    ahead: int = 0
    partial: Partial | None = None


class PagedLayer:
    """One layer's pages, as one batch uses them."""

    def __init__(
        self, gpu: Gpu, batch: Batch, cache: KvCache, layer: int, query_width: int, dtype: torch.dtype
    ) -> None:
        """The products are in `dtype`."""
        self._gpu, self._batch, self._device, self._shape = gpu, batch, cache.device, (shape := cache.shape)
        (self._keys, self._values), self._dtype = cache.layers[layer], dtype
        self._group = query_width // (shape.kv_heads * shape.head_dim)
        room = len(batch.spans) * -(-batch.longest // shape.block_size)
        self._tables = batch.on_device(cache.device, Batch.tables, cache, room=room)
        page, cell = cache.pages.stride(0), shape.cell_bytes
        strides = page // shape.dtype.itemsize, cell // shape.dtype.itemsize
        self._sizes = *strides, shape.block_size, shape.padded_dim, self._group, shape.head_dim

        # A tile's channels. A latent key has more than its value, and no power of two would fit them well together.
        self._width = max(power_of_two(shape.value_dim), LEAST_SIDE)
        self._rest = max(power_of_two(extra), LEAST_SIDE) if (extra := shape.head_dim - shape.value_dim) else 0
        # float32 can't use tensor cores, and its products take so many registers that a larger tile would spill.
        narrowing = 4 if dtype == torch.float32 else 1
        self._most_rows, self._tile_keys = (
            max(min(elements // self._width, most) // narrowing, LEAST_SIDE)
            for elements, most in (QUERY_TILE, KEY_TILE)
        )
        self._heads = min(self._group, self._most_rows)  # of a group, in one program
        self._grid = shape.kv_heads, -(-self._group // self._heads)

    def store(self, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None) -> Tensor:
        """Writes the keys and values. Gives the queries, which have had `rotary` applied as the keys have."""
        shape, batch = self._shape, self._batch
        rotated = query.new_empty(query.shape) if rotary else None
        cos_sin, norms = (rotary.cos_sin, (rotary.query_norm, rotary.key_norm)) if rotary else (None, (None, None))
        attention.store[len(batch), shape.kv_heads](
            *rows(query), *rows(key), *rows(value), rotated,
            as_bits(self._keys), None if shape.latent else as_bits(self._values),
            batch.on_device(self._device, pieces.pack_slots, shape.block_size), self._tables,
            cos_sin, *weight_and_eps(norms[0]), *weight_and_eps(norms[1]),
            *self._sizes, power_of_two(shape.padded_dim), power_of_two(self._group), num_warps=2,
        )  # fmt: skip
        return query if rotated is None else rotated

    def attend(self, query: Tensor, out: Tensor, scores: Scores, *, prefill: bool) -> None:
        """For the rows of several tokens, or else those of one."""
        shape, batch = self._shape, self._batch
        window = min((scores.window or NO_WINDOW) + scores.ahead, NO_WINDOW)
        tile_rows = self._most_rows if prefill else max(power_of_two(self._heads), LEAST_SIDE)
        tokens = tile_rows // self._heads if prefill else 1
        spare = -(-WAVES * self._gpu.processors // math.prod(self._grid))
        stripe, out_lse = scores.partial or (Stripe(), None)
        cut = pieces.Cut(prefill, shape.block_size, window, tokens, spare, scores.ahead, stripe)
        # Each row of several tokens, be they a prompt's or proposals, may end in a piece that is not full.
        unsplit = len(batch) // tokens + min(len(batch.spans), len(batch) // 2) if prefill else len(batch.spans)
        merged = min(spare * tokens, len(batch) if prefill else len(batch.spans))
        work = batch.on_device(self._device, pieces.pack_pieces, cut, room=(unsplit + spare) * pieces.PIECE)
        merges = batch.on_device(self._device, pieces.pack_merges, cut, room=merged * pieces.MERGE)

        heads, sinks, base_two = self._group * shape.kv_heads, dense(scores.sinks), math.log2(math.e)
        lse = out.new_empty(merged + spare * tokens, heads, dtype=torch.float32)
        parts = lse.new_empty(*lse.shape, shape.value_dim)
        attention.attend[len(work) // pieces.PIECE, *self._grid](
            *rows(query), *map(self._gpu.readable, (self._keys, self._values)), work, self._tables,
            *rows(out), out_lse, parts, lse,
            window, scores.scale * base_two, scores.softcap * base_two if scores.softcap else None, sinks,
            *self._sizes, shape.value_dim, self._width, self._rest, self._heads, tile_rows, self._tile_keys,
            TRITON_TYPES[self._dtype], *stripe,
            num_warps=8 if tile_rows * self._width > 2**13 else 4,
            num_stages=2 * self._gpu.stages - 1,  # the loads of the page table take every other stage
        )  # fmt: skip
        # Launched even with nothing to merge, so that it compiles during warm-up. Triton skips an empty grid.
        attention.merge[len(merges) // pieces.MERGE, heads](
            parts, lse, merges, sinks, *rows(out), out_lse, shape.value_dim, self._width, MERGED_AT_ONCE
        )
