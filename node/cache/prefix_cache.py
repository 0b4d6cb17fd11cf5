"""Finds the blocks that already hold a prompt's prefix, and evicts the least recently used."""

from collections import OrderedDict
from collections.abc import Iterable

from adapter.hashes import HintState, hint


class PrefixCache:
    """An index of full blocks, by the digest of all tokens up to a block's end.

    Routers place requests by hints, which are short names for some of these digests.
    """

    def __init__(self) -> None:
        self.evictable: OrderedDict[int, None] = OrderedDict()  # blocks that no task holds, least recently used first
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._hint_of: dict[int, int] = {}
        self._hint_changes: dict[int, HintState] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._digest_of

    def match(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for digest in digests:
            if (block := self._block_of.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def add(self, block: int, digest: bytes, *, hinted: bool) -> None:
        """Lets other tasks share a full block, unless another block already has the same contents."""
        if digest in self._block_of or block in self:
            return
        self._block_of[digest], self._digest_of[block] = block, digest
        if hinted:
            self._hint_of[block] = hint(digest)
            self._note(block, HintState.HELD)

    def hold(self, block: int) -> None:
        """Keeps a cached block from eviction, until `release`."""
        del self.evictable[block]
        self._note(block, HintState.HELD)

    def release(self, block: int) -> None:
        self.evictable[block] = None
        self._note(block, HintState.EVICTABLE)

    def evict(self) -> int:
        block, _ = self.evictable.popitem(last=False)
        del self._block_of[self._digest_of.pop(block)]
        self._note(block, HintState.EVICTED)
        self._hint_of.pop(block, None)
        return block

    def _note(self, block: int, state: HintState) -> None:
        if block in self._hint_of:
            self._hint_changes[self._hint_of[block]] = state

    def hints(self) -> dict[int, HintState]:
        return {
            name: HintState.EVICTABLE if block in self.evictable else HintState.HELD
            for block, name in self._hint_of.items()
        }

    def take_hint_changes(self) -> dict[int, HintState]:
        changes, self._hint_changes = self._hint_changes, {}
        return changes
