"""The work that the tiers' state machines hand out. Whoever drives them does a job, and passes it to `Tiers.done`."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar, Generic, NamedTuple, TypeVar

from adapter.cache_groups import CacheGroup, Keeps
from node.tiers.host import Entry
from node.tiers.tier import Geometry, Name

P = TypeVar("P")  # says where a file is


class Fault(StrEnum):
    MISSING = "missing"  # deleted or expired since it was found
    DAMAGED = "damaged"  # cut short, changed, or another block's
    VERSION = "version"  # of a newer format
    IO = "io"  # the disk or a copy failed
    FULL = "full"
    TIMEOUT = "timeout"


@dataclass(eq=False, kw_only=True)
class Job:
    lane: ClassVar[str]  # the jobs of one lane run one after another
    then: Callable[[], None] = lambda: None  # what its owner does once it has ended
    began: float = 0.0
    stale: bool = False  # the cache has been reset since it began
    # These and each kind's results are for the driver to fill in.
    seconds: float = 0.0
    fault: Fault | None = None
    problem: str = ""


@dataclass(eq=False)
class Move(Job):
    """Copies blocks between host memory and these pages of the cache."""

    entries: list[Entry]
    pages: list[list[int]]


class Save(Move):
    """From the cache. Like a handoff's sender it pins nothing there, so the blocks are checked afterwards."""

    lane = "save"


class Load(Move):
    """Into the cache."""

    lane = "load"


@dataclass(eq=False)
class Lookup(Job):
    """Finds how much of a text the folder has, in few calls, since each may cross a network."""

    lane = "lookup"
    groups: Sequence[CacheGroup]
    block_size: int
    digests: Sequence[bytes]
    lacking: Sequence[int]  # the indices of the full group's blocks that the rank has nowhere else
    found: list[Name] = field(default_factory=list)
    absent: list[Name] = field(default_factory=list)

    def search(self, exists: Callable[[Name], bool]) -> None:
        # Files go tail first, so a few of them stand for all. One that is missing after all fails its read.
        chain, count = [self._name(0, index) for index in self.lacking], 0
        if chain and exists(chain[0]):
            count = bisect_left(chain, True, lo=1, key=lambda name: not exists(name))
        self.found, self.absent = chain[:count], chain[count:]
        reach = self.lacking[count] if self.absent else len(self.digests)
        for number, group in enumerate(self.groups[1:], 1):
            needed, run = 1 if group.keeps is Keeps.STATE else -(-(group.window - 1) // self.block_size), 0
            for index in reversed(range(reach)):  # back to the latest checkpoint
                run = run + 1 if exists(name := self._name(number, index)) else 0
                (self.found if run else self.absent).append(name)
                if run >= needed:
                    break

    def _name(self, group: int, index: int) -> Name:
        return Name(group, self.digests[index], (index + 1) * self.block_size)


@dataclass(eq=False)
class Read(Job):
    """From files into host memory."""

    lane = "read"
    entries: list[Entry]
    misses: dict[Entry, Fault] = field(default_factory=dict)


@dataclass(eq=False)
class Write(Job):
    """From host memory into files. Then it marks the files of the `used` blocks as used now."""

    lane = "write"
    entries: list[Entry]
    used: list[Name]
    written: int = 0  # bytes
    absent: list[Name] = field(default_factory=list)  # of `used`


class File(NamedTuple, Generic[P]):
    used_at: float
    size: int
    end: int  # as in `Name`
    name: Name | None  # None unless it is a whole block of this rank's model
    place: P


@dataclass(eq=False)
class Sweep(Job):
    """Lists the folder, and deletes the least recently used files, of any model, beyond `limit` bytes."""

    lane = "sweep"
    geometry: Geometry
    limit: int
    known: list[Name]
    room: int  # for more names than those
    size: int = 0  # of the files that are left
    folder_id: str = ""
    found: list[Name] = field(default_factory=list)
    absent: list[Name] = field(default_factory=list)

    def review(self, files: Iterable[File[P]], delete: Callable[[P], None]) -> None:
        """Takes the files that have not expired. It sorts by a heap, since one long call would keep the GIL."""
        heap: list[tuple[float, int, int, File[P]]] = []
        present: dict[Name, float] = {}
        for file in files:
            heapq.heappush(heap, (file.used_at, -file.end, len(heap), file))  # a tail is no use without its head
            self.size += file.size
            if file.name:
                present[file.name] = file.used_at
        while self.size > self.limit:
            *_, file = heapq.heappop(heap)
            delete(file.place)
            self.size -= file.size
            if file.name:
                del present[file.name]
        self.absent = [name for name in self.known if present.pop(name, None) is None]
        self.found = [name for name in present if self.geometry.is_hinted(name)]
        if len(self.found) > (room := self.room + len(self.absent)):
            self.found = heapq.nlargest(room, self.found, key=present.__getitem__)


@dataclass(eq=False)
class Clear(Job):
    """Deletes this model's files."""

    lane = "write"  # so that no write that began before it lands after it
    every_model: bool


FolderJob = Lookup | Read | Write | Sweep | Clear
LANES = tuple(kind.lane for kind in (Save, Load, Lookup, Read, Write, Sweep))
