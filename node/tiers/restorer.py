"""Brings a task's prefix back from the tiers, if that beats computing it. A state machine with no I/O.

A restore is a pull: the task is `PULLING`, and holds a slot and its pages. Each block joins the prefix cache as it
arrives, and at the end the task starts from its longest hit, like any other. So a restore that fails, or that takes
too long, costs only what had not come yet. Files are read into host memory, so a hung disk holds none of the cache.

A block's way is: `unread` in a file, `ready` in host memory, loaded into the cache. One read and one load run at once.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from adapter.roles import Stage
from node.cache.block import Block
from node.handoff.state import OVERDUE_SECONDS
from node.scheduling.task import Phase
from node.text.scheduler import TextScheduler
from node.text.task import TextTask
from node.tiers.folder import FolderTier, Start
from node.tiers.host import Entry, HostTier
from node.tiers.jobs import Fault, Load, Read
from node.tiers.lookups import Lookups
from node.tiers.plan import plan_restore
from node.tiers.saver import Savers
from node.tiers.tier import Name, Tier

MAX_ATTEMPTS = 3  # after a bad file, a task may still find an earlier checkpoint
MIN_PATIENCE_SECONDS = 1.0  # a restore may take this long, or as long as computing would


@dataclass(eq=False)
class _Restore:
    task: TextTask
    deadline: float
    blocks: dict[Name, Block]  # those that have still to arrive
    unread: deque[Name]  # in files
    ready: deque[tuple[Entry, Tier]]  # pinned in host memory, each with the tier that it came from
    gain: int  # in tokens, if all goes well
    hit: int  # what the cache had before
    restored: Counter[Tier] = field(default_factory=Counter)  # bytes
    missed: bool = False  # a file was bad, so it may plan again
    given_up: bool = False


class Restorer:
    def __init__(
        self, scheduler: TextScheduler, host: HostTier, folder: FolderTier | None, savers: Savers, start: Start
    ) -> None:
        self.now = 0.0
        self._scheduler, self._host, self._folder, self._savers, self._start = scheduler, host, folder, savers, start
        self._geometry = host.geometry
        self._attempts: dict[TextTask, int] = {}  # of each task that it has seen
        self._lookups = Lookups(host, folder, self._looked_up)
        self._restores: dict[TextTask, _Restore] = {}
        self._reading: tuple[_Restore, Read] | None = None
        self._loading: tuple[_Restore, Load] | None = None

    # From admission, whose `Restorer` protocol says what these mean.

    def takes(self, task: TextTask) -> bool:
        if task not in self._attempts:
            self._attempts[task] = 0
            self._lookups.begin(task, self._prefill_speed, self.now)
        return task in self._lookups or self._begin(task)

    def is_saving_for(self, task: TextTask) -> bool:
        pages = self._scheduler.identity.pages_for(task.admission_tokens)
        return self._savers[task.cache.pool].is_saving_for(pages, self.now)

    def forget(self, task: TextTask) -> None:
        self._attempts.pop(task, None)
        self._lookups.forget(task)
        if restore := self._restores.pop(task, None):
            self._give_up(restore)

    # Beginnings.

    @property
    def _prefill_speed(self) -> float:
        return self._scheduler.speeds[Stage.PREFILL]

    def _looked_up(self, task: TextTask) -> None:
        if not task.ended and not self._begin(task) and task.phase is Phase.PULLING:
            self._scheduler.admission.resume(task)

    def _begin(self, task: TextTask) -> bool:
        """Whether the task's prefix is on its way, or soon will be."""
        host = self._host
        if self._attempts[task] >= MAX_ATTEMPTS:
            return False
        if (plan := plan_restore(task, host, self._folder, self._prefill_speed)) is None:
            return False
        waits = task.phase is Phase.WAITING
        if waits and any(not other.blocks.keys().isdisjoint(plan.sources) for other in self._restores.values()):
            return True  # another task is restoring some of the same blocks
        # Pinned first, or the blocks that make way for them could push them out of host memory.
        ready = deque[tuple[Entry, Tier]]((host.pin(name.key), host) for name in plan.blocks_in(host))
        postponed = waits and self.is_saving_for(task)
        blocks = None if postponed else self._scheduler.admission.admit_restore(task, plan.target)
        if blocks is None:
            for entry, _ in reversed(ready):
                host.unpin(entry)
            return postponed
        restore = self._restores[task] = _Restore(
            task,
            deadline=self.now + max(plan.gain / self._prefill_speed, MIN_PATIENCE_SECONDS),
            blocks={name: blocks[name.key] for name in plan.sources},
            unread=deque(plan.blocks_in(self._folder) if self._folder else ()),
            ready=ready,
            gain=plan.gain,
            hit=plan.hit,
        )
        self._attempts[task] += 1
        for name in plan.blocks_in(None):
            self._arrived(restore, name)
        self._end_if_over(restore)
        return True

    # Copies.

    def advance(self) -> None:
        """The restore with the least left to do goes first."""
        restores = sorted(
            (each for each in self._restores.values() if not each.task.ended), key=lambda r: len(r.blocks)
        )
        if self._folder and not self._reading and (restore := next((each for each in restores if each.unread), None)):
            self._read(self._folder, restore)
        if not self._loading and (restore := next((each for each in restores if each.ready), None)):
            self._load(restore)

    def _read(self, folder: FolderTier, restore: _Restore) -> None:
        host, geometry, read = self._host, self._geometry, Read([])
        staged = sum(
            len(entry.pages) for each in self._restores.values() for entry, tier in each.ready if tier is folder
        )
        room = geometry.batch_pages if staged < geometry.batch_pages and folder.readable else 0
        while restore.unread and (room := room - geometry.pages([name := restore.unread[0]])) >= 0:
            if name.key in host:
                restore.ready.append((host.pin(name.key), folder))
            elif name.key not in host.entries and (entry := host.allocate(name)):
                read.entries.append(entry)
            else:
                break
            restore.unread.popleft()
        if read.entries:
            self._reading = restore, read
            folder.start(read, lambda: self._on_read(folder, restore, read))

    def _awaits_read(self, restore: _Restore) -> bool:
        return self._reading is not None and self._reading[0] is restore and not restore.given_up

    def _on_read(self, folder: FolderTier, restore: _Restore, read: Read) -> None:
        self._reading, host = None, self._host
        for entry in read.entries:
            entry.filled = not (read.fault or read.stale or entry in read.misses)
            if entry.filled and self._savers[restore.task.cache.pool].keeps_all:
                host.keep(entry)
            if not entry.filled:
                host.forget(entry)
            if entry.filled and not restore.given_up:
                restore.ready.append((entry, folder))
            else:
                host.unpin(entry)
        for entry, fault in read.misses.items():
            folder.forget([entry.name])
            self._scheduler.count(self._scheduler.metrics.tier_faults, 1, folder.name, fault)
        if read.fault or read.misses:
            restore.missed = not read.fault
            restore.unread.clear()
        else:
            was_timed = bool(folder.speed)
            folder.measured(self._geometry.size(entry.name for entry in read.entries), read.seconds, self.now)
            if folder.speed and not was_timed:
                self._stop_slow_reads(folder)
        self._end_if_over(restore)

    def _stop_slow_reads(self, folder: FolderTier) -> None:
        """Restores that began before the folder's speed was known go on only if they beat computing."""
        for restore in [each for each in self._restores.values() if each.unread]:
            tokens = restore.gain  # with windows or states, a part of the restore is of no use
            if restore.task.cache.resumes_anywhere:
                tokens += restore.hit - (restore.unread[0].end - self._geometry.identity.block_size)
            if self._geometry.size(restore.unread) / folder.speed > tokens / self._prefill_speed:
                restore.unread.clear()
                self._end_if_over(restore)

    def _load(self, restore: _Restore) -> None:
        batch, room = list[tuple[Entry, Tier]](), self._geometry.batch_pages
        while restore.ready and (room := room - len(restore.ready[0][0].pages)) >= 0:
            batch.append(restore.ready.popleft())
        task, entries = restore.task, [entry for entry, _ in batch]
        load = Load(entries, [restore.blocks[entry.name].pages for entry in entries])

        def loaded() -> None:
            self._loading = None
            task.copies_in_flight -= 1
            for entry, tier in batch:
                if not (load.fault or load.stale):
                    self._arrived(restore, entry.name)
                    restore.restored[tier] += self._geometry.size([entry.name])
                self._host.unpin(entry)
            if load.fault:
                self._give_up(restore)
            else:
                self._host.measured(self._geometry.size(entry.name for entry in entries), load.seconds, self.now)
            if task.ended:
                self._scheduler.free_if_unused(task)
            self._end_if_over(restore)

        task.copies_in_flight += 1
        self._loading = restore, load
        self._start(load, loaded)

    def _arrived(self, restore: _Restore, name: Name) -> None:
        hinted = not name.group and not name.end % self._scheduler.identity.hint_stride
        restore.task.cache.pool.prefix_cache.add(restore.blocks.pop(name), name.key, name.end, hinted=hinted)

    # Endings.

    def _give_up(self, restore: _Restore) -> None:
        """Only a load that is under way still arrives."""
        for entry in self._reading[1].entries if self._reading and self._reading[0] is restore else ():
            self._host.forget(entry)
        restore.given_up = True
        restore.unread.clear()
        while restore.ready:
            self._host.unpin(restore.ready.pop()[0])
        self._update_backlogs()

    def _end_if_over(self, restore: _Restore) -> None:
        task, scheduler = restore.task, self._scheduler
        self._update_backlogs()
        if self._restores.get(task) is not restore or task.ended:
            return
        if restore.unread or self._awaits_read(restore) or restore.ready or task.copies_in_flight:
            return
        del self._restores[task]
        gain = min(max(task.cache_hit() - restore.hit, 0), restore.gain)
        for tier, size in restore.restored.items():
            scheduler.count(scheduler.metrics.tier_restored_bytes, size, tier.name)
            scheduler.count(scheduler.metrics.tier_hits, round(gain * size / restore.restored.total()), tier.name)
        if restore.given_up or not restore.missed:
            self._attempts[task] = MAX_ATTEMPTS
        if not self._begin(task):
            scheduler.admission.resume(task)

    def _update_backlogs(self) -> None:
        geometry, restores = self._geometry, self._restores.values()
        # Roughly, since this runs after every copy: each block is taken to be as large as the next one.
        self._host.backlog = sum(
            len(each.ready) * geometry.size([each.ready[0][0].name]) for each in restores if each.ready
        )
        if self._folder:
            self._folder.backlog = sum(
                len(each.unread) * geometry.size([each.unread[0]]) for each in restores if each.unread
            )

    def tick(self) -> None:
        self._lookups.tick(self.now)
        if self._loading:
            restore, load = self._loading
            restore.task.copy_is_overdue = restore.task.ended and self.now - load.began > OVERDUE_SECONDS
        folder = self._folder
        for restore in list(self._restores.values()):
            if folder and (restore.unread or self._awaits_read(restore)):
                if self.now > restore.deadline:
                    self._scheduler.count(self._scheduler.metrics.tier_faults, 1, folder.name, Fault.TIMEOUT)
                elif folder.readable:
                    continue
                self._give_up(restore)
                self._end_if_over(restore)

    def reset(self) -> None:
        for restore in list(self._restores.values()):
            self._give_up(restore)
            self._end_if_over(restore)

    # Accounts.

    def pinned(self) -> Iterator[Entry]:
        """Apart from those in jobs."""
        return (entry for restore in self._restores.values() for entry, _ in restore.ready)

    def check_invariants(self) -> None:
        tasks = self._scheduler.tasks
        assert all(tasks.get(task.id) is task for task in self._attempts), "a freed task is still remembered"
        assert all(task.ended or task.phase is Phase.PULLING for task in self._restores), "a task runs too early"
        if self._loading:
            restore, load = self._loading
            own = {page for block in restore.task.cache.held() if not block.key for page in block.pages}
            assert all(own.issuperset(pages) for pages in load.pages), "a load writes to pages that are freed or shared"

    @property
    def loading(self) -> list[TextTask]:
        """The task of each load in flight."""
        return [self._loading[0].task] if self._loading else []
