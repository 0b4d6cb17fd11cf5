"""Turns a chunk into the bytes to copy, between workers that hold any shares of the cache.

`pieces.py` does the same for shares that are rectangles of a page, which is all that older ranks know.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from adapter.cache_groups import Keeps
from adapter.handoff import Access, Chunk, Edges, Shard, Share
from node.cache.kv_cache import CacheShape
from node.cache.layout import CacheLayout
from node.cache.share import Runs, layout_holding, runs_of

Ints = NDArray[np.int64]
WIRE = np.dtype("<i8")


class Spans(NamedTuple):
    """Ranges of a worker's cache, in bytes from its start."""

    starts: Ints
    sizes: Ints

    @property
    def nbytes(self) -> int:
        return int(self.sizes.sum())

    def pick(self, some: slice) -> "Spans":
        return Spans(self.starts[some], self.sizes[some])

    def views(self, memory: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        flat = memory.reshape(-1)
        return [flat[start : start + size] for start, size in zip(*(x.tolist() for x in self), strict=True)]

    def pieces(self, most_bytes: int, most_spans: int) -> list[slice]:
        """Cuts them into lots. One may exceed `most_bytes` by its last span."""
        lots = (self.sizes.cumsum() - self.sizes) // most_bytes + np.arange(len(self.sizes)) // most_spans
        return [slice(*ends) for ends in pairwise([0, *np.flatnonzero(np.diff(lots)) + 1, len(lots)])]

    def encode(self) -> bytes:
        return np.stack(self).astype(WIRE).tobytes()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(*np.frombuffer(data, WIRE).reshape(2, -1))

    def check(self, cache_bytes: int) -> None:
        """Raises ValueError. On a GPU, a bad index would end the rank."""
        starts, sizes = self
        if not len(sizes) or starts.min() < 0 or sizes.min() <= 0 or (sizes > cache_bytes - starts).any():
            raise ValueError(f"some of these bytes lie outside a cache of {cache_bytes}")
        if ((starts | sizes) % 4).any():
            raise ValueError("these bytes are not whole words")

    def units(self) -> tuple[int, Ints]:
        """The largest unit in which they all are whole, and the index of each such unit that they cover."""
        unit = int(np.gcd.reduce(np.concatenate(self)))
        counts = self.sizes // unit
        return unit, np.repeat(self.starts // unit - (counts.cumsum() - counts), counts) + np.arange(counts.sum())


class Stretch(NamedTuple):
    """Neighbouring blocks of one group, of each of which a chunk has the same pages."""

    group: int
    pages: range  # their indices in a block
    blocks: int

    def section(self, layout: CacheLayout) -> int:
        """That of its first page, numbered as in `orders.py`."""
        return min(sum(group.pages for group in layout.groups[: self.group]) + self.pages.start, len(layout.sections))


def stretches_of(chunk: Chunk, layout: CacheLayout) -> list[Stretch]:
    """The chunk's pages come in the order of `TaskCache.full_pages` or `tail_pages`."""
    left, stretches = len(chunk.blocks), []
    at = chunk.tail.start if chunk.tail else chunk.start
    for number, group in enumerate(layout.groups):
        if not group.pages or (chunk.tail and not number):
            continue
        end = at + left
        if chunk.tail and group.keeps is Keeps.WINDOW:
            first = max(chunk.tail.checkpoint + 1 - group.window, 0) // layout.block_size
            end = (-(-chunk.tokens // layout.block_size) - first) * group.pages
        while count := max(min(left, end - at), 0):
            page = at % group.pages
            pages = range(page, min(page + count, group.pages))
            stretches.append(Stretch(number, pages, 1 if page else max(count // group.pages, 1)))
            at, left = at + len(pages) * stretches[-1].blocks, left - len(pages) * stretches[-1].blocks
        at -= end
    if left:
        raise ValueError(f"the chunk has {left} pages too many")
    return stretches


def blocks_of(stretches: Sequence[Stretch], pages: Sequence[int], edges: Edges, layout: CacheLayout) -> list[Ints]:
    """For each stretch, [blocks, pages in a block]. Trial pages are in no block, so they stand in for their edges."""
    before, after = stretches[0].pages.start, layout.groups[stretches[-1].group].pages - stretches[-1].pages.stop
    tables, at = [], 0
    listed = np.array([*(edges.before or [pages[0]] * before), *pages, *(edges.after or [pages[-1]] * after)], np.int64)
    for group, _, blocks in stretches:
        size = blocks * layout.groups[group].pages
        tables.append(listed[at : at + size].reshape(blocks, size // blocks))
        at += size
    return tables


class Blocks(NamedTuple):
    """Some stretches, with the sender's and the receiver's pages as `blocks_of` gives them."""

    stretches: Sequence[Stretch]
    theirs: Sequence[Ints]
    ours: Sequence[Ints]

    def between(self, sender: Access, receiver: Access) -> "Blocks":
        """Those that both of these workers hold, with the numbers that each of them has for the pages."""
        if sender.holders == receiver.holders == 1:
            return self
        stretches, theirs, ours = list[Stretch](), list[Ints](), list[Ints]()
        for stretch, source, target in zip(*self, strict=True):
            held = source[:, 0] % sender.holders == sender.holder
            held &= target[:, 0] % receiver.holders == receiver.holder
            stretches.append(stretch._replace(blocks=int(held.sum())))
            theirs.append(source[held] // sender.holders)
            ours.append(target[held] // receiver.holders)
        return Blocks(stretches, theirs, ours)


def describe(layout: CacheLayout) -> Share:
    return Share(layout.page_bytes, tuple(runs.astype(WIRE).tobytes() for runs in runs_of(layout)))


class Holding(NamedTuple):
    """A worker's share of each group's blocks."""

    page_bytes: int
    runs: list[Runs]

    @classmethod
    def of(cls, shard: Shard, whole: CacheLayout) -> Self:
        share = shard.ways.share or describe(layout_holding(whole, shard.cells))
        return cls(share.page_bytes, [np.frombuffer(runs, WIRE).reshape(-1, 3) for runs in share.runs])

    def locate(self, stretches: Sequence[Stretch], blocks: Sequence[Ints], whole: CacheLayout) -> Spans:
        """Where it has its part of the stretches' unsharded pages. `blocks` are its own, as `blocks_of` gives them."""
        runs, starts, sizes = self.runs, [], []
        for (group, pages, count), table in zip(stretches, blocks, strict=True):
            first, end = runs[group][:, 0].searchsorted(np.array([pages.start, pages.stop]) * whole.page_bytes)
            page, offset = np.divmod(runs[group][first:end, 1], self.page_bytes)
            starts.append((table[:, page] * self.page_bytes + offset).ravel())
            sizes.append(np.tile(runs[group][first:end, 2], count))
        return Spans(np.concatenate(starts), np.concatenate(sizes))

    def of_shape(self, shape: CacheShape, whole: CacheLayout) -> Self:
        """Only its runs in the unsharded sections that have this shape."""
        runs, first = [], 0
        for group, own in zip(whole.groups, self.runs, strict=True):
            pages = [page for page, each in enumerate(whole.sections[first : first + group.pages]) if each == shape]
            runs.append(own[np.isin(own[:, 0] // whole.page_bytes, pages)])
            first += group.pages
        return self._replace(runs=runs)


class Supply(NamedTuple):
    """What one of a sender's workers gives one of a receiver's. The two lists of runs match one for one."""

    shard: Shard
    theirs: Holding
    ours: Holding


def supplies(shards: Sequence[Shard], ours: Holding, whole: CacheLayout) -> list[Supply]:
    """Each of the sender's holders gives all that we need of the blocks that it has."""
    holders = dict.fromkeys(shard.ways.holder for shard in shards)
    by_holder = ([shard for shard in shards if shard.ways.holder == holder] for holder in holders)
    return [supply for workers in by_holder for supply in _supplies(workers, ours, whole)]


def _supplies(shards: Sequence[Shard], ours: Holding, whole: CacheLayout) -> list[Supply]:
    """Each of our bytes comes from the first worker that holds it, since several may hold replicas."""
    holdings = [Holding.of(shard, whole) for shard in shards]
    found = [
        Supply(s, each._replace(runs=[]), ours._replace(runs=[])) for s, each in zip(shards, holdings, strict=True)
    ]
    for group, own, *others in zip(whole.groups, ours.runs, *(each.runs for each in holdings), strict=True):
        every = np.concatenate([own, *others])
        cuts = np.unique([every[:, 0], every[:, 0] + every[:, 2]])  # no run begins or ends between two of these
        starts, sizes = cuts[:-1], np.diff(cuts)
        missing = (targets := _translate(starts, own)) >= 0
        for supply, runs in zip(found, others, strict=True):
            given = missing & ((sources := _translate(starts, runs)) >= 0)
            supply.theirs.runs.append(np.stack([starts, sources, sizes], 1)[given])
            supply.ours.runs.append(np.stack([starts, targets, sizes], 1)[given])
            missing &= ~given
        if missing.any() and group.keeps is not Keeps.STATE:  # a state has padding, which no worker need hold
            raise ValueError("the sender's workers don't hold all of a block between them")
    return found


def _translate(offsets: Ints, runs: Runs) -> Ints:
    """From the unsharded block to the worker's. It is -1 where the worker lacks the byte."""
    if not len(runs):
        return np.full_like(offsets, -1)
    start, own, size = runs[np.maximum(runs[:, 0].searchsorted(offsets, "right") - 1, 0)].T
    return np.where((start <= offsets) & (offsets < start + size), own + offsets - start, -1)
