"""Allocates every cache group's blocks from one budget of pages, and counts the references to each block."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain

from node.cache.block import Block
from node.cache.holders import ONE_HOLDER, Holders
from node.cache.prefix_cache import PrefixCache


class BlockPool:
    """Each page is in one of three states: in a block that tasks hold, in one that is only cached, or blank.

    It has one replica's pages. Under --cp they lie on several stripes, and a block's are all on one.
    """

    def __init__(self, stripe_pages: int, holders: Holders = ONE_HOLDER, replica: int = 0) -> None:
        self.holders, self.total = holders, stripe_pages * holders.stripes
        self.free_by_stripe = [stripe_pages] * holders.stripes  # pages that no task holds
        self.prefix_cache = PrefixCache()
        # Stacks, so that recent pages are reused and the memory behind the rest is never touched.
        own = range(replica * holders.stripes, (replica + 1) * holders.stripes)
        self._blank = [list(reversed(range(first, holders.page(first, stripe_pages), holders.total))) for first in own]

    @property
    def num_free(self) -> int:
        return sum(self.free_by_stripe)

    @property
    def emptiest_stripe(self) -> int:
        return self.free_by_stripe.index(max(self.free_by_stripe))

    def stripe_of(self, block: Block) -> int:
        return self.holders.stripe(block.pages[0]) if block.pages else 0

    @property
    def num_blank(self) -> int:
        """The pages that can be allocated without evicting a block, evenly from each stripe."""
        return self.holders.stripes * min(map(len, self._blank))

    def fits(self, cached: Iterable[Block], new_pages: int) -> bool:
        """Whether a task could hold the `cached` blocks of a prefix hit, and this many more pages of every stripe."""
        left = self.free_by_stripe.copy()
        for block in cached:
            if not block.references:
                left[self.stripe_of(block)] -= len(block.pages)
        return new_pages <= min(left)

    def allocate(self, pages: int, stripe: int = 0) -> Block:
        if pages > self.free_by_stripe[stripe]:
            raise RuntimeError(f"a block needs {pages} pages, but only {self.free_by_stripe[stripe]} are free")
        while len(self._blank[stripe]) < pages:
            evicted = self.prefix_cache.evict()
            self._blank[self.stripe_of(evicted)] += evicted.pages
        self.free_by_stripe[stripe] -= pages
        return Block([self._blank[stripe].pop() for _ in range(pages)])

    def hold(self, block: Block) -> None:
        """Shares a cached block."""
        block.references += 1
        if block.references == 1:
            self.free_by_stripe[self.stripe_of(block)] -= len(block.pages)
            self.prefix_cache.hold(block)

    def free(self, block: Block, *, keep_cached: bool = True) -> None:
        if not block.references:
            raise RuntimeError(f"the block of pages {block.pages} was freed twice")
        block.references -= 1
        if not block.references:
            self.free_by_stripe[self.stripe_of(block)] += len(block.pages)
            if not self.prefix_cache.release(block, keep_cached):
                self._blank[self.stripe_of(block)] += reversed(block.pages)

    def reset_prefix_cache(self) -> None:
        for block in self.prefix_cache.reset():
            self._blank[self.stripe_of(block)] += block.pages

    def check_invariants(self, references: Counter[Block]) -> None:
        """Takes how often each block appears in the tasks' tables."""
        assert all(block.references == count for block, count in references.items()), "a reference count is wrong"
        evictable = self.prefix_cache.evictable
        assert not any(block.references for block in evictable), "a held block can be evicted"
        held = [page for block in references for page in block.pages]
        assert len(held) == self.total - self.num_free, "the free pages are miscounted"
        for stripe, free in enumerate(self.free_by_stripe[1:], 1):
            taken = sum(self.holders.stripe(page) == stripe for page in held)
            assert free + taken == self.total // self.holders.stripes, "a stripe's free pages are miscounted"
        pages = [*held, *chain(*self._blank), *(page for block in evictable for page in block.pages)]
        assert len(pages) == len(set(pages)) == self.total, "a page is lost, or has two owners"
