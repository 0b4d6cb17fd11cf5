"""Finds the blocks that already hold a prompt's prefix, and evicts the least recently used."""

from collections import OrderedDict
from typing import Protocol

from adapter.hashes import HintState, hint
from node.cache.block import Block, Key


class Watcher(Protocol):
    """Follows the cached blocks, to save them in a tier."""

    def cached(self, block: Block) -> None: ...

    def released(self, block: Block) -> None:
        """It has become the last in line for eviction."""

    def taken(self, block: Block) -> None:
        """It is no longer in that line, if it was."""


class PrefixCache:
    """An index of finished blocks, by their group and the digest of all tokens up to their end.

    Tasks that compute or pull one prefix at the same time each have a copy of it. All copies are indexed while they are
    held, so a running task's whole prefix can always be shared. Only one stays cached afterwards.

    Routers place requests by hints, which are short names for some of the digests.
    """

    def __init__(self) -> None:
        self.evictable: OrderedDict[Block, None] = OrderedDict()  # those that no task holds, least recently used first
        self.watcher: Watcher | None = None
        self._copies: dict[Key, list[Block]] = {}  # oldest first; all but the oldest are held
        self._hint_of: dict[Key, int] = {}
        self._hint_changes: dict[int, HintState] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._copies

    def __getitem__(self, key: Key) -> Block:
        """Of several copies it gives a held one, which costs no free page."""
        return self._copies[key][-1]

    def add(self, block: Block, key: Key, end: int, *, hinted: bool = False) -> None:
        """Lets other tasks share a finished block, which its task still holds."""
        self._copies.setdefault(key, []).append(block)
        block.key, block.end = key, end
        if hinted:
            self._hint_of[key] = hint(key[1])
        self._note(key)
        if self.watcher:
            self.watcher.cached(block)

    def hold(self, block: Block) -> None:
        """Keeps a cached block from eviction, until `release`."""
        del self.evictable[block]
        self._note(block.key)
        if self.watcher:
            self.watcher.taken(block)

    def release(self, block: Block, keep: bool) -> bool:
        """For a block that no task holds any more. Returns whether it stays cached."""
        if block.key is None or block not in (copies := self._copies.get(block.key, [])):
            return False
        if keep and len(copies) == 1:
            self._evict_last(block)
            self._note(block.key)
            return True
        self._remove(block)
        if copies and copies[0] in self.evictable:
            self._evict_last(copies[0])
        return False

    def _evict_last(self, block: Block) -> None:
        self.evictable[block] = None
        self.evictable.move_to_end(block)
        if self.watcher:
            self.watcher.released(block)

    def evict(self) -> Block:
        block, _ = self.evictable.popitem(last=False)
        self._remove(block)
        if self.watcher:
            self.watcher.taken(block)
        return block

    def reset(self) -> list[Block]:
        """Forgets every block, so that no later task shares one. Returns those that no task holds."""
        unheld = list(self.evictable)
        self._hint_changes |= dict.fromkeys(self._hint_of.values(), HintState.EVICTED)
        self.evictable, self._copies, self._hint_of = OrderedDict(), {}, {}
        return unheld

    def _remove(self, block: Block) -> None:
        key, block.key = block.key, None
        assert key is not None
        self._copies[key].remove(block)
        self._note(key)
        if not self._copies[key]:
            del self._copies[key]
            self._hint_of.pop(key, None)

    def _note(self, key: Key | None) -> None:
        if key is not None and key in self._hint_of:
            self._hint_changes[self._hint_of[key]] = self._state(key)

    def _state(self, key: Key) -> HintState:
        if not (copies := self._copies[key]):
            return HintState.EVICTED
        return HintState.EVICTABLE if copies[-1] in self.evictable else HintState.HELD

    def hints(self) -> dict[int, HintState]:
        return {name: self._state(key) for key, name in self._hint_of.items()}

    def take_hint_changes(self) -> dict[int, HintState]:
        changes, self._hint_changes = self._hint_changes, {}
        return changes
