"""Who holds each block of the KV cache, and the prefix cache over the blocks that nobody holds."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from adapter.hashes import hint


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.holders = [0] * total
        # A stack, so that the blocks in use stay few and the memory behind the rest is never touched.
        self._blank = list(range(total - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and held by nobody, least recently used first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._hints: dict[int, int] = {}  # of the blocks that routers are told about
        self.hint_changes: list[tuple[int, bool]] = []

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def hints(self) -> Iterable[int]:
        return self._hints.values()

    def match(self, digests: Iterable[bytes]) -> list[int]:
        """The cached blocks of the longest prefix."""
        blocks = []
        for digest in digests:
            if (block := self._by_digest.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def take(self, shared: Sequence[int], fresh: int) -> list[int] | None:
        """Holds the cached blocks `shared` and `fresh` new ones: all of them, or none."""
        if fresh + sum(block in self._idle for block in shared) > self.free:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._blank.pop() if self._blank else self._evict() for _ in range(fresh))]
        for block in blocks:
            self.holders[block] += 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a tail is no use without its head, so it is evicted first
            if not self.holders[block]:
                raise RuntimeError(f"block {block} was released twice")
            self.holders[block] -= 1
            if self.holders[block]:
                continue
            if block in self._digests:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, digest: bytes, *, hinted: bool) -> None:
        """Lets others share a full block, unless its like is cached already."""
        if self._by_digest.setdefault(digest, block) == block and block not in self._digests:
            self._digests[block] = digest
            if hinted:
                self._hints[block] = hint(digest)
                self.hint_changes.append((self._hints[block], True))

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digests.pop(block)]
        if block in self._hints:
            self.hint_changes.append((self._hints.pop(block), False))
        return block
