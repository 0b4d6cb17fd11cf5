"""Allocates the blocks of the KV cache, and counts the references to each."""

from collections import Counter
from collections.abc import Sequence

from node.cache.prefix_cache import PrefixCache


class BlockPool:
    """Each block is in one of three states: held by tasks, evictable from the prefix cache, or blank."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.prefix_cache = PrefixCache()
        self._references: Counter[int] = Counter()  # of the held blocks only
        # A stack, so that recent blocks are reused and the memory behind the rest is never touched.
        self._blank = list(range(total - 1, -1, -1))

    @property
    def num_free(self) -> int:
        return self.total - len(self._references)

    def allocate(self, cached: Sequence[int], num_new: int) -> list[int] | None:
        """Holds the `cached` blocks of a prefix hit and `num_new` more: all of them, or none."""
        unheld = [block for block in cached if block not in self._references]
        if len(unheld) + num_new > self.num_free:
            return None
        for block in unheld:
            self.prefix_cache.hold(block)
        blocks = [*cached, *(self._blank.pop() if self._blank else self.prefix_cache.evict() for _ in range(num_new))]
        self._references.update(blocks)
        return blocks

    def free(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix's tail is no use without its head, so the tail is evicted first
            if block not in self._references:
                raise RuntimeError(f"block {block} was freed twice")
            self._references[block] -= 1
            if self._references[block]:
                continue
            del self._references[block]
            if not self.prefix_cache.release(block):
                self._blank.append(block)

    def check_invariants(self, references: Counter[int]) -> None:
        """Takes how often each block appears in the tasks' block tables."""
        assert references.items() == self._references.items(), "reference counts differ from the block tables"
        evictable = self.prefix_cache.evictable
        assert len(references) + len(evictable) + len(self._blank) == self.total, "a block is lost, or counted twice"
        assert evictable.keys().isdisjoint(references), "a held block can be evicted"
