"""The accounts of a rank's host memory: a tier, and the way between its cache and files."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from adapter.tiers import HOST, TierReport
from node.cache.block import Key
from node.tiers.tier import Geometry, Name, Tier


@dataclass(eq=False, slots=True)
class Entry:
    """A block in host memory."""

    name: Name
    pages: list[int]
    pins: int = 1  # the copies and restores that use it
    filled: bool = False
    kept: bool = False  # otherwise it is only passing through, and goes with its last pin


class HostTier(Tier):
    name = HOST

    def __init__(self, geometry: Geometry, capacity: int, *, stages: bool) -> None:
        """It keeps `capacity` bytes. If it `stages` blocks for files, it has some more pages for that."""
        super().__init__(geometry)
        self.capacity_pages = capacity // geometry.page_bytes
        self.total_pages = self.capacity_pages + geometry.staging_pages * stages
        self.entries: dict[Key, Entry] = {}
        self._evictable: OrderedDict[Entry, None] = OrderedDict()  # least recently used first
        self._blank: list[int] = []  # a stack, so that the memory behind the pages from `_touched` on is never taken
        self._touched = 0
        self._kept_pages = 0

    def __contains__(self, key: Key) -> bool:
        return key in self.entries and self.entries[key].filled

    def names(self) -> Iterable[Name]:
        return (entry.name for entry in self.entries.values() if entry.kept)

    def report(self) -> TierReport:
        size = self.geometry.page_bytes
        kept, boot_id = min(self._kept_pages, self.capacity_pages), self.geometry.identity.boot_id
        return TierReport(self.name, boot_id, kept * size, self.capacity_pages * size, self.speed, self.backlog)

    def allocate(self, name: Name) -> Entry | None:
        """A pinned entry to fill, or None if too many pages are pinned."""
        pages = self.geometry.block_pages[name.group]
        new = min(max(pages - len(self._blank), 0), self.total_pages - self._touched)
        self._blank += range(self._touched, self._touched + new)
        self._touched += new
        while len(self._blank) < pages <= self.total_pages and self._evictable:
            self._evict()
        if len(self._blank) < pages:
            return None
        entry = self.entries[name.key] = Entry(name, [self._blank.pop() for _ in range(pages)])
        return entry

    def pin(self, key: Key) -> Entry:
        entry = self.entries[key]
        entry.pins += 1
        self._evictable.pop(entry, None)
        return entry

    def keep(self, entry: Entry) -> None:
        """Lets a filled entry outlast its pins."""
        if self.capacity_pages and not entry.kept and self.entries.get(entry.name.key) is entry:
            entry.kept = True
            self._kept_pages += len(entry.pages)
            self._note(entry.name, True)

    def unpin(self, entry: Entry) -> None:
        entry.pins -= 1
        if not entry.pins and entry.kept:
            self._evictable[entry] = None
        elif not entry.pins:
            self._free(entry)
        while self._kept_pages > self.capacity_pages and self._evictable:
            self._evict()

    def reset(self) -> None:
        """Forgets every entry. One that is pinned keeps its pages until it is unpinned."""
        while self._evictable:
            self._evict()
        for entry in list(self.entries.values()):
            self.forget(entry)

    def forget(self, entry: Entry) -> None:
        if self.entries.get(entry.name.key) is entry:
            del self.entries[entry.name.key]
        if entry.kept:
            entry.kept = False
            self._kept_pages -= len(entry.pages)
            self._note(entry.name, False)

    def _evict(self) -> None:
        self._free(self._evictable.popitem(last=False)[0])

    def _free(self, entry: Entry) -> None:
        self.forget(entry)
        self._blank += reversed(entry.pages)

    def check_invariants(self, pins: Counter[Entry]) -> None:
        assert all(entry.pins == count for entry, count in pins.items()), "an entry miscounts its pins"
        assert all(entry.kept and entry.filled and not entry.pins for entry in self._evictable), "a pin can be evicted"
        pages = [*self._blank, *(page for entry in (*pins, *self._evictable) for page in entry.pages)]
        assert len(pages) == len(set(pages)) == self._touched, "a page of host memory is lost, or has two owners"
        assert self._kept_pages == sum(len(entry.pages) for entry in self.entries.values() if entry.kept)
