"""Finds the blocks that already hold a prompt's prefix, and evicts the least recently used."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from adapter.hashes import HintState, hint


class PrefixCache:
    """An index of full blocks, by the digest of all tokens up to a block's end.

    Tasks that compute or pull one prefix at the same time each have a copy of it. All copies are indexed while they are
    held, so a running task's whole prefix can always be shared. Only one stays cached afterwards.

    Routers place requests by hints, which are short names for some of the digests.
    """

    def __init__(self) -> None:
        self.evictable: OrderedDict[int, None] = OrderedDict()  # blocks that no task holds, least recently used first
        self._blocks_of: dict[bytes, list[int]] = {}  # oldest first; all but the oldest are held
        self._digest_of: dict[int, bytes] = {}
        self._hint_of: dict[bytes, int] = {}
        self._hint_changes: dict[int, HintState] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._digest_of

    def match(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix. Of several copies it takes a held one, which costs no free block."""
        return [self._blocks_of[digest][-1] for digest in takewhile(self._blocks_of.__contains__, digests)]

    def add(self, block: int, digest: bytes, *, hinted: bool) -> None:
        """Lets other tasks share a full block, which its task still holds."""
        self._blocks_of.setdefault(digest, []).append(block)
        self._digest_of[block] = digest
        if hinted:
            self._hint_of[digest] = hint(digest)
        self._note(digest)

    def hold(self, block: int) -> None:
        """Keeps a cached block from eviction, until `release`."""
        del self.evictable[block]
        self._note(self._digest_of[block])

    def release(self, block: int) -> bool:
        """For a block that no task holds any more. Returns whether it stays cached."""
        if (digest := self._digest_of.get(block)) is None:
            return False
        copies = self._blocks_of[digest]
        if len(copies) == 1:
            self.evictable[block] = None
            self._note(digest)
            return True
        self._remove(block)
        if copies[0] in self.evictable:
            self.evictable.move_to_end(copies[0])
        return False

    def evict(self) -> int:
        block, _ = self.evictable.popitem(last=False)
        self._remove(block)
        return block

    def _remove(self, block: int) -> None:
        digest = self._digest_of.pop(block)
        self._blocks_of[digest].remove(block)
        self._note(digest)
        if not self._blocks_of[digest]:
            del self._blocks_of[digest]
            self._hint_of.pop(digest, None)

    def _note(self, digest: bytes) -> None:
        if digest in self._hint_of:
            self._hint_changes[self._hint_of[digest]] = self._state(digest)

    def _state(self, digest: bytes) -> HintState:
        if not (blocks := self._blocks_of[digest]):
            return HintState.EVICTED
        return HintState.EVICTABLE if blocks[-1] in self.evictable else HintState.HELD

    def hints(self) -> dict[int, HintState]:
        return {name: self._state(digest) for digest, name in self._hint_of.items()}

    def take_hint_changes(self) -> dict[int, HintState]:
        changes, self._hint_changes = self._hint_changes, {}
        return changes
