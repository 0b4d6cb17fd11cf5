"""Does the jobs of a virtual rank's tiers, with a cost model in place of threads and a disk."""

import secrets
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from baton.virtual.world import Process
from node.tiers.jobs import Clear, Fault, File, FolderJob, Job, Load, Lookup, Move, Read, Save, Sweep, Write
from node.tiers.state import Tiers
from node.tiers.tier import Name

CALL_SECONDS = 0.0005  # of any job, besides its bytes
LISTING_SECONDS = 2e-5  # for each file, in a sweep
POLL_SECONDS = 0.1  # how often a job sees whether its disk still hangs

_Path = tuple[str, Name]  # the weights and layout, and the block


class Pages(Protocol):
    """Stands for a cache."""

    def read(self, page: int) -> Any: ...

    def write(self, page: int, data: Any) -> None: ...


@dataclass(slots=True)
class VirtualFile:
    used_at: float
    size: int
    pages: list[Any] | None  # None once it is damaged


@dataclass(eq=False)
class VirtualDisk:
    """Ranks may share one. Each reads and writes at the full `speed`."""

    speed: float = 3e9  # bytes per second
    files: dict[_Path, VirtualFile] = field(default_factory=dict)
    hangs: bool = False
    refuses: Fault | None = None  # why it can't be changed
    id: str = field(default_factory=partial(secrets.token_hex, 4))


class VirtualTiers:
    def __init__(self, rank: Process, tiers: Tiers, cache: Pages, disk: VirtualDisk, host_speed: float) -> None:
        self.tiers, self.disk, self.host_speed = tiers, disk, host_speed
        self._rank, self._cache, self._geometry = rank, cache, tiers.host.geometry
        self._model = f"{self._geometry.identity.fingerprint} {self._geometry.identity.layout}"
        self._memory: dict[int, Any] = {}  # by page
        self._lanes = defaultdict[str, deque[Job]](deque)

    def flush(self) -> None:
        jobs, self.tiers.jobs = self.tiers.jobs, []
        for job in jobs:
            self._lanes[job.lane].append(job)
            if len(self._lanes[job.lane]) == 1:
                self._begin(job)

    def _begin(self, job: Job) -> None:
        size = self._geometry.size(entry.name for entry in job.entries) if isinstance(job, Move | Read | Write) else 0
        job.seconds = CALL_SECONDS + size / (self.host_speed if isinstance(job, Move) else self.disk.speed)
        job.seconds += LISTING_SECONDS * len(self.disk.files) * isinstance(job, Sweep)
        self._rank.after(job.seconds, partial(self._end, job))

    def _end(self, job: Job) -> None:
        if isinstance(job, Move):
            self._move(job)
        elif self.disk.hangs:
            job.seconds += POLL_SECONDS
            return self._rank.after(POLL_SECONDS, partial(self._end, job))
        elif isinstance(job, FolderJob):
            self._on_disk(job, self.disk.files, self._rank.world.now)
        (lane := self._lanes[job.lane]).popleft()
        if lane:
            self._begin(lane[0])
        self.tiers.done(job, self._rank.now)

    def _move(self, job: Move) -> None:
        """It sees the pages as they are when it ends, which is the worst case."""
        for entry, pages in zip(job.entries, job.pages, strict=True):
            for stored, page in zip(entry.pages, pages, strict=True):
                if isinstance(job, Save):
                    self._memory[stored] = self._cache.read(page)
                elif isinstance(job, Load):
                    self._cache.write(page, self._memory[stored])

    def _on_disk(self, job: FolderJob, files: dict[_Path, VirtualFile], now: float) -> None:
        match job:
            case Lookup():
                job.search(lambda name: (self._model, name) in files)
            case Read():
                for entry in job.entries:
                    if (file := files.get((self._model, entry.name))) and file.pages is not None:
                        self._memory.update(zip(entry.pages, file.pages, strict=True))
                    else:
                        job.misses[entry] = (
                            Fault.DAMAGED if files.pop((self._model, entry.name), None) else Fault.MISSING
                        )
            case Write() | Clear() if self.disk.refuses:
                job.fault, job.problem = self.disk.refuses, "the disk refuses"
            case Write():
                for entry in job.entries:
                    if (self._model, entry.name) not in files:
                        job.written += (size := self._geometry.size([entry.name]))
                        files[self._model, entry.name] = VirtualFile(now, size, [self._memory[p] for p in entry.pages])
                job.absent = [name for name in job.used if (self._model, name) not in files]
                for name in {*job.used, *(entry.name for entry in job.entries)}.difference(job.absent):
                    files[self._model, name].used_at = now
            case Sweep():
                listed = [
                    File(file.used_at, file.size, name.end, name if model == self._model else None, (model, name))
                    for (model, name), file in files.items()
                ]
                job.folder_id = self.disk.id
                job.review(listed, files.__delitem__)
            case Clear():
                for path in [path for path in files if job.every_model or path[0] == self._model]:
                    del files[path]
