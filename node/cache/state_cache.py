"""How a recurrent layer's state lies in the pages of a state block."""

from collections.abc import Sequence

import torch
from msgspec import Struct
from torch import Tensor

from node.cache.kv_cache import TILE, padded


class StateShape(Struct, frozen=True):
    """A state is float32 [heads, rows, columns]. A head never spans two pages, and is [column // 16, row, column % 16].

    In a recurrence, rows are key channels and columns are value channels. In a convolution, rows are the latest inputs,
    oldest first, and a head is a range of channels.
    """

    heads: int
    rows: int
    columns: int

    @property
    def head_bytes(self) -> int:
        return 4 * self.rows * padded(self.columns)


class StateCache:
    def __init__(self, shape: StateShape, pages: Tensor, places: Sequence[tuple[int, int]], block_pages: int) -> None:
        """`places` has, for each head, the index of its page among a block's `block_pages`, and its byte offset."""
        self.shape, self.pages, self.block_pages = shape, pages, block_pages
        self.places = torch.tensor(places, dtype=torch.int32, device=pages.device)
        self._places = places

    def read(self, block: Sequence[int]) -> Tensor:
        return torch.stack(self._heads(block)).transpose(1, 2).flatten(2)[..., : self.shape.columns]

    def write(self, block: Sequence[int], state: Tensor) -> None:
        panels = torch.nn.functional.pad(state, (0, -self.shape.columns % TILE)).unflatten(2, (-1, TILE))
        for head, values in zip(self._heads(block), panels.transpose(1, 2), strict=True):
            head.copy_(values)

    def _heads(self, block: Sequence[int]) -> list[Tensor]:
        size, rows = self.shape.head_bytes, self.shape.rows
        spans = (self.pages[block[page], offset : offset + size] for page, offset in self._places)
        return [span.view(torch.float32).view(-1, rows, TILE) for span in spans]
