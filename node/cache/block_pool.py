"""Allocates every cache group's blocks from one budget of pages, and counts the references to each block."""

from collections import Counter
from collections.abc import Iterable

from node.cache.block import Block
from node.cache.prefix_cache import PrefixCache


class BlockPool:
    """Each page is in one of three states: in a block that tasks hold, in one that is only cached, or blank."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.num_free = total  # pages that no task holds
        self.prefix_cache = PrefixCache()
        # A stack, so that recent pages are reused and the memory behind the rest is never touched.
        self._blank = list(range(total - 1, -1, -1))

    @property
    def num_blank(self) -> int:
        """The pages that can be allocated without evicting a block."""
        return len(self._blank)

    def fits(self, cached: Iterable[Block], new_pages: int) -> bool:
        """Whether a task could hold the `cached` blocks of a prefix hit, and this many more pages."""
        return sum(len(block.pages) for block in cached if not block.references) + new_pages <= self.num_free

    def allocate(self, pages: int) -> Block:
        if pages > self.num_free:
            raise RuntimeError(f"a block needs {pages} pages, but only {self.num_free} are free")
        while len(self._blank) < pages:
            self._blank += self.prefix_cache.evict().pages
        self.num_free -= pages
        return Block([self._blank.pop() for _ in range(pages)])

    def hold(self, block: Block) -> None:
        """Shares a cached block."""
        block.references += 1
        if block.references == 1:
            self.num_free -= len(block.pages)
            self.prefix_cache.hold(block)

    def free(self, block: Block, *, keep_cached: bool = True) -> None:
        if not block.references:
            raise RuntimeError(f"the block of pages {block.pages} was freed twice")
        block.references -= 1
        if not block.references:
            self.num_free += len(block.pages)
            if not self.prefix_cache.release(block, keep_cached):
                self._blank += reversed(block.pages)

    def reset_prefix_cache(self) -> None:
        self._blank += (page for block in self.prefix_cache.reset() for page in block.pages)

    def check_invariants(self, references: Counter[Block]) -> None:
        """Takes how often each block appears in the tasks' tables."""
        assert all(block.references == count for block, count in references.items()), "a reference count is wrong"
        evictable = self.prefix_cache.evictable
        assert not any(block.references for block in evictable), "a held block can be evicted"
        held = [page for block in references for page in block.pages]
        assert len(held) == self.total - self.num_free, "the free pages are miscounted"
        pages = [*held, *self._blank, *(page for block in evictable for page in block.pages)]
        assert len(pages) == len(set(pages)) == self.total, "a page is lost, or has two owners"
