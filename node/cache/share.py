"""Where a worker's bytes of a block lie in the unsharded block.

A block's pages are counted end to end here, so an offset is `page's index in the block * page bytes + offset in page`.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from adapter.handoff import Cells
from node.cache.kv_cache import TILE
from node.cache.layout import CacheLayout

# [runs, 3]: the offset in the unsharded block, that in the worker's, and the size. They are in the unsharded order, and
# none crosses the edge of a page on either side. A run of keys and values is some whole cells.
Runs = NDArray[np.int64]
_Run = tuple[int, int, int]


def runs_of(layout: CacheLayout) -> list[Runs]:
    """For each cache group, all that a worker with this layout holds."""
    whole = layout.whole
    found: list[list[_Run]] = [[] for _ in whole.groups]
    for index in layout.slots:
        group, start = _layer_start(whole, index)
        cell_bytes, own = whole.sections[whole.slots[index][0]].cell_bytes, _layer_start(layout, index)[1]
        for heads in layout.held[index]:
            found[group].append((start + heads.start * cell_bytes, own, len(heads) * cell_bytes))
            own += len(heads) * cell_bytes
    for index in layout.states:
        found[-1] += _state_runs(layout, index)
    return [_merged(runs, whole.page_bytes, layout.page_bytes) for runs in found]


def layout_holding(whole: CacheLayout, cells: Cells) -> CacheLayout:
    """That of a worker whose share is a rectangle of each page. It undoes `CacheLayout.cells`."""
    if not whole.is_grid:
        return whole
    layers, heads = range(*cells.layers), range(*cells.heads)
    if not cells.count or layers.stop > whole.sections[0].layers or heads.stop > whole.sections[0].kv_heads:
        raise ValueError(f"a page has no layers {cells.layers} and KV heads {cells.heads}")
    return whole.share({index: [heads] for index, (_, layer) in whole.slots.items() if layer in layers})


def _layer_start(layout: CacheLayout, index: int) -> tuple[int, int]:
    """An attention layer's group, and its offset in that group's block."""
    page, layer = layout.slots[index]
    shape, group = layout.sections[page], 0
    while page >= layout.groups[group].pages:
        page, group = page - layout.groups[group].pages, group + 1
    return group, page * layout.page_bytes + layer * shape.kv_heads * shape.cell_bytes


def _state_runs(layout: CacheLayout, index: int) -> Iterator[_Run]:
    """A state lies in panels of [rows, TILE] floats, and a worker may hold only some columns of one."""
    shape, own = layout.states[index], 0

    def locate(side: CacheLayout, column: int) -> tuple[int, int]:
        """The offset of the column's first row, and the columns from there to its panel's end."""
        head, column = divmod(column, shape.columns)
        (page, offset), (panel, lane) = side.places[index][head], divmod(column, TILE)
        start = page * side.page_bytes + offset + 4 * (panel * shape.rows * TILE + lane)
        return start, min(TILE - lane, shape.columns - column)

    for columns in layout.held[index]:
        column = columns.start
        while column < columns.stop:
            (start, left), (own_start, own_left) = locate(layout.whole, column), locate(layout, own)
            count = min(left, own_left, columns.stop - column)
            if count == left == own_left and start % (4 * TILE) == own_start % (4 * TILE) == 0:
                yield start, own_start, 4 * shape.rows * TILE
            else:
                yield from (
                    (start + 4 * TILE * row, own_start + 4 * TILE * row, 4 * count) for row in range(shape.rows)
                )
            column, own = column + count, own + count


def _merged(runs: Iterable[_Run], whole_page: int, own_page: int) -> Runs:
    merged: list[list[int]] = []
    for start, own, size in sorted(runs):
        follows = merged and (start - merged[-1][0], own - merged[-1][1]) == (merged[-1][2],) * 2
        if follows and start % whole_page and own % own_page:
            merged[-1][2] += size
        else:
            merged.append([start, own, size])
    return np.array(merged, np.int64).reshape(-1, 3)
