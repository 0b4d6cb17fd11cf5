"""The memory of the paged KV cache. The scheduler's block pool tracks who owns each block."""

from collections.abc import Callable

import torch
from msgspec import Struct

TILE = 16  # tokens that are stored together, and channels too


class CacheShape(Struct, frozen=True):
    layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype

    def __post_init__(self) -> None:
        if self.block_size <= 0 or self.block_size % TILE:
            raise ValueError(f"The block size is {self.block_size}. Use a positive multiple of {TILE}.")

    @property
    def padded_dim(self) -> int:
        return -(-self.head_dim // TILE) * TILE

    @property
    def block_bytes(self) -> int:
        return self.layers * self.kv_heads * self.block_size * 2 * self.padded_dim * self.dtype.itemsize

    @property
    def layout(self) -> str:
        """Two ranks may swap raw blocks if and only if their layouts are equal."""
        dtype = str(self.dtype).removeprefix("torch.")
        return f"tile{TILE}-{dtype}-l{self.layers}-h{self.kv_heads}-d{self.head_dim}-b{self.block_size}"


class KvCache:
    """Blocks lie one after another, so a handoff copies rows of `pages`.

    A block is [layer, kv head, tile, key or value]. Inside a tile, keys and values are each laid out as the right-hand
    side of the product that reads them. In bfloat16, two neighbours along the summed axis share a 32-bit word (a
    pair), which is what the CPU's dot product instruction takes. Slots that were never written may hold anything.
    """

    def __init__(
        self,
        shape: CacheShape,
        blocks: int,
        device: str | torch.device = "cpu",
        allocate: Callable[[int], torch.Tensor] | None = None,
    ) -> None:
        self.shape = shape
        self.blocks = blocks
        self.device = torch.device(device)
        nbytes = blocks * shape.block_bytes
        memory = allocate(nbytes) if allocate else torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.pages = memory[:nbytes].view(blocks, shape.block_bytes)

        self.pair = pair = 2 if shape.dtype == torch.bfloat16 else 1
        outer = (blocks, shape.layers, shape.kv_heads, shape.block_size // TILE)
        keys, values = self.pages.view(shape.dtype).view(*outer, 2, shape.padded_dim * TILE).unbind(4)
        # [*outer, channel // pair, token, channel % pair]
        self.keys = keys.view(*outer, shape.padded_dim // pair, TILE, pair)
        # [*outer, channel // TILE, token // pair, channel % TILE, token % pair]
        self.values = values.view(*outer, shape.padded_dim // TILE, TILE // pair, TILE, pair)
