"""The accounts of a folder of blocks: what it is known to hold, whether it answers, and when to sweep it.

Other nodes write and delete there too, so nothing here is certain. A read checks every file.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable

from adapter.tiers import FILES, TierReport
from node.cache.block import Key
from node.tiers.jobs import Clear, Fault, FolderJob, Job, Lookup, Read, Sweep, Write
from node.tiers.tier import Geometry, Name, Tier

MAX_KNOWN = 2**17  # blocks. A lookup finds the others.
NAMES_AT_ONCE = 4096  # of a sweep's results, since they are taken in under the rank's lock
LOOKUP_SECONDS = 1.0  # after which a task stops waiting for a lookup
SILENCE_SECONDS = 5.0  # after which a read or a write counts as hung
RETRY_SECONDS = 5.0  # after a failure
# A sweep leaves this share of the cap free, and a rank writes half of that before it sweeps again.
HEADROOM = 1 / 8
SWEEP_SECONDS, IDLE_SWEEP_SECONDS = 2.0, 60.0  # between sweeps, if the rank has written since the last, and if not
SWEEP_SHARE = 0.005  # the most of the time that such routine sweeps take

Start = Callable[[Job, Callable[[], None]], None]  # hands a job to the driver, with what to do once it has ended


class FolderTier(Tier):
    name = FILES

    def __init__(self, geometry: Geometry, capacity: int, start: Start, count: Callable[[Fault], None]) -> None:
        super().__init__(geometry)
        self.capacity = capacity
        two_blocks = 2 * max(geometry.block_pages) * geometry.page_bytes
        self.limit = max(capacity - max(int(capacity * HEADROOM), two_blocks), 0)  # what a sweep leaves
        self.known: OrderedDict[Key, Name] = OrderedDict()  # oldest first
        self.now = 0.0
        self._start, self._count = start, count
        self._jobs: dict[FolderJob, None] = {}  # in flight
        self._hung: set[FolderJob] = set()
        self._id = geometry.identity.boot_id  # until a sweep has read the folder's own
        self._problems: dict[type[Job], str] = {}  # of each kind of job whose latest has failed
        self._retry_at: dict[type[Job], float] = {}
        self._clear: Clear | None = None  # one that has still to succeed
        self._size = self._written = 0  # bytes that the last sweep left, and that this rank has written since
        self._full = False
        self._swept: Sweep | None = None
        self._news: deque[tuple[Name, bool]] = deque()  # from that sweep, still to be taken in

    def __contains__(self, key: Key) -> bool:
        return key in self.known and self.readable

    def names(self) -> Iterable[Name]:
        return self.known.values()

    @property
    def problem(self) -> str:
        return "The disk does not answer" if self._hung else next(iter(self._problems.values()), "")

    def report(self) -> TierReport:
        size = self._size + self._written
        return TierReport(
            self.name, self._id, size, self.capacity, self.speed, self.backlog, self.problem, self.readable
        )

    # What it holds.

    def learn(self, names: Iterable[Name]) -> None:
        for name in names:
            if name.key not in self.known:
                self._note(name, True)
            self.known[name.key] = name
            self.known.move_to_end(name.key)
        while len(self.known) > MAX_KNOWN:
            self._note(self.known.popitem(last=False)[1], False)

    def forget(self, names: Iterable[Name]) -> None:
        for name in names:
            if self.known.pop(name.key, None):
                self._note(name, False)

    # Whether it can be used.

    @property
    def readable(self) -> bool:
        return not self._clear and not (self._hung and any(isinstance(job, Lookup | Read) for job in self._hung))

    @property
    def clearing(self) -> bool:
        return self._clear is not None

    @property
    def takes_writes(self) -> bool:
        """Whether there is any use in waiting to write."""
        failing = Write in self._problems or Clear in self._problems or (Sweep in self._problems and self._is_crowded())
        return not self._hung and not failing

    def is_busy(self, kind: type[Job]) -> bool:
        return self.now < self._retry_at.get(kind, 0.0) or any(isinstance(job, kind) for job in self._jobs)

    def room(self) -> int:
        """The bytes that may be written now. With none, a sweep is due."""
        return 0 if self._clear or self.is_busy(Write) or self._is_crowded() else self._allowance - self._written

    @property
    def _allowance(self) -> int:
        return (self.capacity - self.limit + 1) // 2

    def _is_crowded(self) -> bool:
        return self._written >= self._allowance

    # Jobs.

    def start(self, job: FolderJob, then: Callable[[], None]) -> None:
        # A failed read counts as a failed lookup: there may be no further read to clear the problem, but lookups go on.
        kind = Lookup if isinstance(job, Read) else type(job)

        def ended() -> None:
            del self._jobs[job]
            self._hung.discard(job)
            self._problems.pop(kind, None)
            if job.fault:
                self._count(job.fault)
                self._problems[kind] = job.problem
                self._retry_at[kind] = self.now + max(RETRY_SECONDS, job.seconds / SWEEP_SHARE * isinstance(job, Sweep))
                self._full |= job.fault is Fault.FULL
            if isinstance(job, Write):
                self._written += job.written
            then()

        self._jobs[job] = None
        self._start(job, ended)

    def tick(self, now: float) -> None:
        super().tick(now)
        for job in self._jobs:
            patience = LOOKUP_SECONDS if isinstance(job, Lookup) else SILENCE_SECONDS
            if isinstance(job, Lookup | Read | Write) and now - job.began > patience and job not in self._hung:
                self._hung.add(job)
                self._count(Fault.TIMEOUT)
        self._take_news()

    def upkeep(self) -> None:
        if (clear := self._clear) and not self.is_busy(Clear):
            self.start(clear, lambda: self._cleared(clear))
        elif not clear and not self.is_busy(Sweep) and self._sweep_is_due():
            # A disk that has filled up below the cap must still let new blocks take the place of old ones.
            limit = min(self.limit, int((self._size + self._written) * (1 - HEADROOM))) if self._full else self.limit
            sweep = Sweep(self.geometry, limit, list(self.known.values()), MAX_KNOWN - len(self.known))
            written, self._full = self._written, False
            self.start(sweep, lambda: self._on_swept(sweep, written))

    def _sweep_is_due(self) -> bool:
        if (last := self._swept) is None or self._full or self._is_crowded():
            return True
        seconds = max(SWEEP_SECONDS if self._written else IDLE_SWEEP_SECONDS, last.seconds / SWEEP_SHARE)
        return self.now >= last.began + seconds

    def _on_swept(self, sweep: Sweep, written_before: int) -> None:
        if not (sweep.fault or sweep.stale):
            self._swept, self._id = sweep, sweep.folder_id or self._id
            self._size, self._written = sweep.size, self._written - written_before
            self._news = deque((name, False) for name in sweep.absent)
            self._news += ((name, True) for name in sweep.found)
            sweep.known = sweep.absent = sweep.found = []
            self._take_news()

    def _take_news(self) -> None:
        for _ in range(min(len(self._news), NAMES_AT_ONCE)):
            name, present = self._news.popleft()
            (self.learn if present else self.forget)([name])

    def reset(self, every_model: bool) -> None:
        """Nothing is read or written until the files are gone, however long the disk refuses."""
        self.forget(list(self.known.values()))
        self._news.clear()
        for kind in (Clear, Write):  # a write that has failed is not tried again, so its problem would stay
            self._retry_at.pop(kind, None)
            self._problems.pop(kind, None)
        self._clear = Clear(every_model or bool(self._clear and self._clear.every_model))

    @property
    def clear_failure(self) -> str:
        return self._problems.get(Clear, "")

    def _cleared(self, clear: Clear) -> None:
        if clear is self._clear:
            self._clear = Clear(clear.every_model) if clear.fault else None
            self._swept, self._size, self._written = None, 0, 0
