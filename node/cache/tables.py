"""The blocks that one task holds in one cache group. Positions count tokens, and `digests[i]` names i + 1 blocks.

A *checkpoint* is a block boundary from which a later prompt is likely to resume. A full group can resume anywhere. A
window or a state moves on, and leaves behind in the prefix cache only what its checkpoints need.
"""

from collections import deque
from collections.abc import Collection, Container, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from adapter.cache_groups import CacheGroup
from node.cache.block import Block, Key
from node.cache.block_pool import BlockPool

UNREAD = 0  # stands in a page table for a block that is behind the window, which no kernel reads


class State(NamedTuple):
    """Where a sequence's recurrent state is, once this many of its tokens have been computed."""

    position: int
    pages: list[int]


class _Table:
    def __init__(self, group: CacheGroup, number: int, pool: BlockPool, block_size: int) -> None:
        self.group = group
        self._number, self._pool, self._block_size = number, pool, block_size
        self._cache = pool.prefix_cache
        self._resumed_at = 0  # what lies up to here came from the prefix cache, and goes back to it

    def needed(self, hit: int) -> range:
        """The indices of the blocks that it takes to resume after `hit` blocks."""
        raise NotImplementedError

    def cached(self, digests: Sequence[bytes], hit: int) -> list[Block]:
        return [self._cache[self._number, digests[index]] for index in self.needed(hit)]


class TokenTable(_Table):
    """For full attention, or a window of it."""

    def __init__(self, group: CacheGroup, number: int, pool: BlockPool, block_size: int, hint_stride: int) -> None:
        super().__init__(group, number, pool, block_size)
        self.blocks: deque[Block] = deque()
        self.first = 0  # the index of `blocks[0]` in the sequence
        self.num_cached = 0  # blocks below this index came from the prefix cache, or were offered to it
        self.page_tables: list[list[int]] = [[] for _ in range(group.pages)]  # one for each page of a block
        self._hint_stride = hint_stride

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def first_visible(self, position: int) -> int:
        """The index of the first block that the token at this position attends to."""
        return max(position + 1 - self.group.window, 0) // self._block_size if self.group.window else 0

    def longest_hit(self, digests: Sequence[bytes], limit: int, have: Container[Key]) -> int:
        """The most blocks, up to `limit`, after which this group could resume from those that we `have`."""
        if not self.group.window:
            return next((index for index in range(limit) if (self._number, digests[index]) not in have), limit)
        hit = index = limit
        while index > self.first_visible(hit * self._block_size):
            index -= 1
            if (self._number, digests[index]) not in have:
                hit = index
        return hit

    def needed(self, hit: int) -> range:
        return range(self.first_visible(hit * self._block_size), hit)

    def wanted(self, hit: int, blocks: int) -> int:
        """The new blocks that a task gets at admission, if its tokens fill `blocks`."""
        first = self.first_visible(hit * self._block_size)
        return max(first + self.group.blocks_for(blocks - first) - hit, 0)

    def resume(self, cached: list[Block], hit: int) -> None:
        self.num_cached, self._resumed_at = hit, hit * self._block_size
        self._place(hit - len(cached), cached)

    def _place(self, first: int, blocks: list[Block]) -> None:
        self.first, self.blocks = first, deque(blocks)
        for section, table in enumerate(self.page_tables):
            table[:] = [UNREAD] * first + [block.pages[section] for block in blocks]

    def missing(self, start: int, end: int, checkpoints: Collection[int]) -> int:
        """The blocks to add before these tokens can be computed."""
        return max(-(-end // self._block_size) - self.end, 0)

    def stripe_pages(self, blocks: int) -> int:
        """The most that so many more blocks take of one stripe."""
        return -(-blocks // self._pool.holders.stripes) * self.group.pages

    def stripe_at(self, position: int) -> int:
        """That of the block which ends here."""
        return (position // self._block_size - 1) % self._pool.holders.stripes

    def add(self) -> None:
        self.blocks.append(block := self._pool.allocate(self.group.pages, self.end % self._pool.holders.stripes))
        for table, page in zip(self.page_tables, block.pages, strict=True):
            table.append(page)

    def commit(self, digests: Sequence[bytes], position: int, keep_from: int, checkpoints: Collection[int]) -> None:
        """Caches what is finished up to `position`, and lets go of what `keep_from` no longer sees."""
        size = self._block_size
        for index in range(self.num_cached, position // size):
            end = (index + 1) * size
            hinted = not self._number and end % self._hint_stride == 0
            self._cache.add(self.blocks[index - self.first], (self._number, digests[index]), end, hinted=hinted)
            self.num_cached = index + 1
        while self.first < self.first_visible(keep_from):
            useful = any(self.first_visible(at) <= self.first < at // size for at in (self._resumed_at, *checkpoints))
            self._pool.free(self.blocks.popleft(), keep_cached=useful)
            for table in self.page_tables:
                table[self.first] = UNREAD
            self.first += 1

    def between(self, first: int, end: int) -> list[Block]:
        return list(islice(self.blocks, first - self.first, max(end - self.first, 0)))

    def tail(self, checkpoint: int, end: int) -> list[Block]:
        """What another rank needs of a window to resume at either position."""
        return self.between(self.first_visible(checkpoint), -(-end // self._block_size))

    def expect_tail(self, checkpoint: int, end: int, blocks: int) -> bool:
        """Moves the unused blocks of a receiver to where that tail belongs. False if they are too few."""
        first = self.first_visible(checkpoint)
        count = min(len(self.blocks), blocks - first)
        kept = 0 if first % self._pool.holders.stripes else count  # or they would lie on the wrong stripes
        while len(self.blocks) > kept:
            self._pool.free(self.blocks.pop())
        self.num_cached = first
        self._place(first, list(self.blocks))
        for _ in range(count - kept) if self._pool.fits((), self.stripe_pages(count - kept)) else ():
            self.add()
        return end <= self.end * self._block_size

    def held(self) -> Iterable[Block]:
        return self.blocks

    def release(self) -> None:
        while self.blocks:  # a prefix's end is no use without its start, so the end is evicted first
            self._pool.free(self.blocks.pop())


class StateTable(_Table):
    """For recurrent layers. A state at a block boundary is a *snapshot*, which is never written again."""

    def __init__(self, group: CacheGroup, number: int, pool: BlockPool, block_size: int) -> None:
        super().__init__(group, number, pool, block_size)
        self._states: dict[int, Block] = {}  # by position, in order; steps in flight may still have to write them
        self._spare: list[Block] = []

    def longest_hit(self, digests: Sequence[bytes], limit: int, have: Container[Key]) -> int:
        return next((hit for hit in range(limit, 0, -1) if (self._number, digests[hit - 1]) in have), 0)

    def needed(self, hit: int) -> range:
        return range(max(hit - 1, 0), hit)

    def wanted(self, hit: int, blocks: int) -> int:
        return 2  # the latest snapshot, and the state that has moved on from it

    def resume(self, cached: list[Block], hit: int) -> None:
        self._resumed_at = hit * self._block_size
        self._states = {self._resumed_at: cached[0]} if cached else {}

    def missing(self, start: int, end: int, checkpoints: Collection[int]) -> int:
        in_place = start % self._block_size > 0
        return max(len(_stops(start, end, checkpoints)) - in_place - len(self._spare), 0)

    def stripe_pages(self, blocks: int) -> int:
        return blocks * self.group.pages

    def stripe_at(self, position: int) -> int:
        """One worker runs a sequence's recurrence, so all its states lie on one stripe."""
        sibling = next(iter(self.held()), None)
        return self._pool.stripe_of(sibling) if sibling else self._pool.emptiest_stripe

    def add(self) -> None:
        self._spare.append(self._pool.allocate(self.group.pages, self.stripe_at(0)))

    def advance(self, start: int, end: int, checkpoints: Collection[int]) -> list[State]:
        """The state that a row reads, unless it starts a sequence, and then those that it writes."""
        states = [State(start, self._states[start].pages)] if start else []
        if start % self._block_size:
            self._spare.append(self._states.pop(start))
        for position in _stops(start, end, checkpoints):
            block = self._states[position] = self._spare.pop()
            states.append(State(position, block.pages))
        return states

    def branch(self, start: int, end: int) -> list[State]:
        """A new state after each of these proposed tokens, since any of them may be the last that is accepted."""
        positions = range(start + 1, end + 1)
        self._states |= {at: self._pool.allocate(self.group.pages, self.stripe_at(at)) for at in positions}
        return [State(position, self._states[position].pages) for position in positions]

    def settle(self, position: int) -> None:
        """Keeps the state at this position, and the snapshots before it."""
        for at in [at for at in self._states if at > position or (at < position and at % self._block_size)]:
            self._pool.free(self._states.pop(at))

    def commit(self, digests: Sequence[bytes], position: int, keep_from: int, checkpoints: Collection[int]) -> None:
        """Caches the snapshots up to `position`, and lets go of those before the last one up to `keep_from`."""
        snapshots = [at for at in self._states if at <= position and at % self._block_size == 0]
        for at in snapshots:
            if self._states[at].key is None:
                self._cache.add(self._states[at], (self._number, digests[at // self._block_size - 1]), at)
        for at in [at for at in snapshots if at <= keep_from][:-1]:
            self._pool.free(self._states.pop(at), keep_cached=at == self._resumed_at or at in checkpoints)

    def tail(self, checkpoint: int, end: int) -> list[Block]:
        return [self._states[at] for at in sorted({checkpoint, end} - {0})]

    def expect_tail(self, checkpoint: int, end: int, blocks: int) -> bool:
        self._states = {at: self._spare.pop() for at in sorted({checkpoint, end} - {0})}
        return True

    def held(self) -> Iterable[Block]:
        return [*self._states.values(), *self._spare]

    def release(self) -> None:
        for block in self.held():
            self._pool.free(block)
        self._states, self._spare = {}, []


def _stops(start: int, end: int, checkpoints: Collection[int]) -> list[int]:
    return [*sorted(at for at in checkpoints if start < at < end), end]
