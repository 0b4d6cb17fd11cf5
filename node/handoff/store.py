"""One worker's share of its rank's cache, as the handoff sees it."""

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from adapter.handoff import Cells, Shard
from node.handoff.pages import Pages, Rows
from node.handoff.pieces import overlap, runs

if TYPE_CHECKING:
    from node.handoff.nixl_agent import Agent


class Store:
    """Thread-safe."""

    def __init__(self, pages: Pages, blocks: int, shard: Shard, agent: "Agent | None" = None) -> None:
        self.shard, self.agent = shard, agent
        self.block_bytes = pages.block_bytes
        self.cell_bytes = pages.block_bytes // shard.cells.count
        self.pages, self._blocks = pages, blocks

    def read(self, blocks: Sequence[int], cells: Cells) -> Rows:
        """The given cells of the blocks, packed as in the cache of a worker that holds only those cells."""
        if not cells.count or overlap(cells, self.shard.cells) != cells or max(blocks) >= self._blocks:
            raise ValueError(f"this worker lacks {cells} of block {max(blocks)}")
        rows = self.pages.read(blocks)
        if cells == self.shard.cells:
            return rows
        found = runs(self.shard.cells, cells, self.cell_bytes)
        return np.concatenate([rows[:, run.source : run.source + run.size] for run in found], axis=1)


class Destination:
    """The blocks that one chunk goes into. A transport fills either `rows`, or the cache itself."""

    def __init__(self, store: Store, blocks: Sequence[int]) -> None:
        self.store, self.blocks = store, blocks
        self._targets = store.pages.targets(blocks)
        self._rows: list[Rows] = []

    def rows(self) -> list[Rows]:
        """A buffer in host memory for each block."""
        self._rows = self._rows or list(islice(self._targets, len(self.blocks)))
        return self._rows

    def commit(self) -> None:
        if self._rows:
            next(self._targets, None)
