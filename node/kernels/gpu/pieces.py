"""Divides a batch's attention among a GPU's programs, on the host.

A *piece* is some tokens of one row, and a range of the keys that they attend to. Where there are too few pieces to fill
the GPU, long ranges are *split*. A split writes a *part* for each of its tokens, and a *merge* joins a token's parts.

    piece: first token's index, tokens, first token's position, the row's place in the tables, first key, end of the
           keys, first part or -1
    merge: token's index, first part, parts, distance between them

A program whose numbers are all zero does nothing.
"""

from typing import NamedTuple

import numpy as np

from node.kernels.batch import Batch, Ints, pack_positions
from node.kernels.stripe import Stripe

PIECE, MERGE = 7, 4  # numbers in each
# A split's keys are a multiple of this, so that reading them outweighs writing its parts. A prompt's are more.
DECODE_SPLIT, PREFILL_SPLIT = 128, 1024


class Cut(NamedTuple):
    """How to divide either a batch's rows of several tokens, or its rows of one."""

    prefill: bool
    block_size: int
    window: int
    tokens: int  # the most in a piece
    spare: int  # the most pieces that splitting may add. A CUDA graph fixes this, but not which rows get them.
    ahead: int = 0  # a token attends as if it stood this much later in its row; `window` counts back from there
    stripe: Stripe = Stripe()  # a piece's keys are numbered among those of this stripe


def pack_slots(batch: Batch, block_size: int) -> Ints:
    """For each token: its position, and where its page is in the tables."""
    _, length, _, table = batch.derived(Batch.extents, block_size).T
    positions = pack_positions(batch)
    return _columns(positions, table.repeat(length) + positions // block_size)


def pack_pieces(batch: Batch, cut: Cut) -> Ints:
    return batch.derived(_divide, cut)[0]


def pack_merges(batch: Batch, cut: Cut) -> Ints:
    return batch.derived(_divide, cut)[1]


def _divide(batch: Batch, cut: Cut) -> tuple[Ints, Ints]:
    extents = batch.derived(Batch.extents, cut.block_size)
    extents = extents[(extents[:, 1] > 1) == cut.prefill]
    row, number = _enumerate(-(-extents[:, 1] // cut.tokens))
    first, length, start, table = extents[row].T
    at = number * cut.tokens
    first, count, start, end = first + at, np.minimum(length - at, cut.tokens), start + at + cut.ahead, start + length
    low, high = np.maximum(start + 1 - cut.window, 0), np.minimum(start + count, end)
    if cut.stripe.ways > 1:
        low, high = (cut.stripe.before(positions, cut.block_size) for positions in (low, high))

    # Every split gets the same share of all the keys.
    unit = PREFILL_SPLIT if cut.prefill else DECODE_SPLIT
    share = max(-(-int((high - low).sum()) // (cut.spare * unit)), 1) * unit
    splits = -(-(high - low) // share)
    merged = np.where(splits > 1, count, 0)
    first_part = (splits * merged).cumsum() - splits * merged

    whole, number = _enumerate(splits)
    lows = low[whole] + number * share
    highs = np.minimum(lows + share, high[whole])
    parts = np.where(merged[whole], first_part[whole] + number * count[whole], -1)
    pieces = _columns(first[whole], count[whole], start[whole], table[whole], lows, highs, parts)
    whole, token = _enumerate(merged)
    merges = _columns(first[whole] + token, first_part[whole] + token, splits[whole], count[whole])
    return pieces[np.argsort(lows - highs)], merges  # the slowest start first, so that all end together


def _enumerate(counts: Ints) -> tuple[Ints, Ints]:
    """For every item of groups that have this many: its group, and its number within the group."""
    group = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return group, np.arange(len(group), dtype=np.int32) - (counts.cumsum(dtype=np.int32) - counts)[group]


def _columns(*columns: Ints) -> Ints:
    return np.stack(columns, axis=1).astype(np.int32)
