"""How keys and values lie in a page."""

import torch
from msgspec import Struct
from torch import Tensor

TILE = 16  # tokens that are stored together, and channels too


def padded(channels: int) -> int:
    return -(-channels // TILE) * TILE


class CacheShape(Struct, frozen=True):
    layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype
    latent: int = 0  # with latent attention, no values are stored: they are this many leading channels of the keys

    def __post_init__(self) -> None:
        if self.block_size <= 0 or self.block_size % TILE:
            raise ValueError(f"The block size is {self.block_size}. Use a positive multiple of {TILE}.")

    @property
    def padded_dim(self) -> int:
        return padded(self.head_dim)

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def block_bytes(self) -> int:
        vectors = self.layers * self.kv_heads * self.block_size * (1 if self.latent else 2)
        return vectors * self.padded_dim * self.dtype.itemsize

    @property
    def layout(self) -> str:
        dtype, latent = str(self.dtype).removeprefix("torch."), f"-latent{self.latent}" if self.latent else ""
        return f"tile{TILE}-{dtype}-l{self.layers}-h{self.kv_heads}-d{self.head_dim}-b{self.block_size}{latent}"


class KvCache:
    """A view of `pages`, [pages, page bytes], in which each page holds one block of these layers.

    A block is [layer, kv head, tile, key or value]. Inside a tile, keys and values are each laid out as the right-hand
    side of the product that reads them. In bfloat16, two neighbours along the summed axis share a 32-bit word (a
    pair), which is what the CPU's dot product instruction takes. Slots that were never written may hold anything.
    """

    def __init__(self, shape: CacheShape, pages: Tensor) -> None:
        self.shape, self.pages, self.device = shape, pages, pages.device
        self.blocks = len(pages)
        self.pair = pair = 2 if shape.dtype == torch.bfloat16 else 1
        outer = (self.blocks, shape.layers, shape.kv_heads, shape.block_size // TILE)
        tiles = pages[:, : shape.block_bytes].view(shape.dtype).view(*outer, -1, shape.padded_dim * TILE).unbind(4)
        # [*outer, channel // pair, token, channel % pair]
        self.keys = tiles[0].view(*outer, shape.padded_dim // pair, TILE, pair)
        # [*outer, channel // TILE, token // pair, channel % TILE, token % pair]; of no use in a latent cache
        self.values = tiles[-1].view(*outer, shape.padded_dim // TILE, TILE // pair, TILE, pair)
