"""A rank's tiers, as one state machine with no I/O. The server, the scripted tests and the simulator all drive it."""

import logging
from collections import Counter
from collections.abc import Callable

from adapter.tiers import FILES, HOST, TierReport
from node.settings import TierSettings
from node.text.scheduler import TextScheduler
from node.text.task import TextTask
from node.tiers.folder import FolderTier
from node.tiers.host import HostTier
from node.tiers.jobs import Fault, Job, Move, Read, Write
from node.tiers.restorer import Restorer
from node.tiers.saver import Saver, Savers
from node.tiers.tier import Geometry, Tier

log = logging.getLogger("baton.tiers")


class Tiers:
    """Whoever drives it does each of the `jobs` on another thread, and then calls `done`."""

    def __init__(self, scheduler: TextScheduler, settings: TierSettings, geometry: Geometry) -> None:
        self.jobs: list[Job] = []
        self._scheduler, self._now = scheduler, 0.0
        self._in_flight: set[Job] = set()
        self._saves_due = False
        self._path, self._logged_problem = settings.folder, ""
        self.host = HostTier(geometry, settings.host_bytes, stages=bool(settings.folder))
        self.folder = None
        if settings.folder:
            self.folder = FolderTier(
                geometry, settings.folder_bytes, self._start, lambda fault: self._fault(FILES, fault)
            )
        self._tiers: list[Tier] = [self.host] if self.host.capacity_pages else []
        if self.folder:
            self._tiers.append(self.folder)
        savers: Savers = {}
        for pool in scheduler.replicas.pools:
            savers[pool] = Saver(pool, self.host, self.folder, self._start, self._count_saved, savers)
        self._savers = list(savers.values())
        self._restorer = Restorer(scheduler, self.host, self.folder, savers, self._start)
        scheduler.admission.restorer = self._restorer
        for tier in self._tiers:  # counters start at 0, or Prometheus's rate() would miss the first increase
            scheduler.count(scheduler.metrics.tier_hits, 0, tier.name)
            for fault in Fault:
                scheduler.count(scheduler.metrics.tier_faults, 0, tier.name, fault)

    def _fault(self, tier: str, fault: Fault) -> None:
        self._scheduler.count(self._scheduler.metrics.tier_faults, 1, tier, fault)

    def _count_saved(self, tier: str, size: int) -> None:
        self._scheduler.count(self._scheduler.metrics.tier_saved_bytes, size, tier)

    def set_time(self, now: float) -> None:
        self._now = self._restorer.now = now
        if self.folder:
            self.folder.now = now

    # Jobs.

    def _start(self, job: Job, then: Callable[[], None]) -> None:
        job.then, job.began = then, self._now
        self._in_flight.add(job)
        self.jobs.append(job)

    def done(self, job: Job, now: float) -> None:
        self.set_time(now)
        self._in_flight.remove(job)
        if job.fault and isinstance(job, Move):
            self._fault(HOST, job.fault)
        job.then()
        del job.then  # it refers to the job, and a cycle would keep both until the next collection
        self._saves_due = True

    def advance(self, now: float) -> None:
        """Starts what can be started. While steps run, saves wait for a full batch or a tick, to wake few threads."""
        self.set_time(now)
        self._restorer.advance()
        if self._saves_due or any(saver.has_a_batch for saver in self._savers) or not self._scheduler.tasks:
            self._saves_due = False
            if self.folder:
                self.folder.upkeep()
            for saver in self._savers:
                saver.advance()

    def tick(self, now: float) -> None:
        self.set_time(now)
        self._saves_due = True
        self.host.tick(now)
        if self.folder:
            self.folder.tick(now)
            self._log_problem(self.folder.problem)
        self._restorer.tick()

    def _log_problem(self, problem: str) -> None:
        if problem and not self._logged_problem:
            log.warning("--kv-dir %s: %s. Requests go on, with fewer cache hits.", self._path, problem)
        elif self._logged_problem and not problem:
            log.info("--kv-dir %s works again", self._path)
        self._logged_problem = problem

    # From the operator and the engine.

    def reset(self, every_model: bool) -> None:
        """Call it right after the prefix cache's own reset."""
        for job in self._in_flight:
            job.stale = True
        for saver in self._savers:
            saver.reset()
        self.host.reset()
        if self.folder:
            self.folder.reset(every_model)
        self._restorer.reset()
        self._saves_due = True

    def hurry(self) -> None:
        for saver in self._savers:
            saver.hurries = True

    @property
    def is_writing(self) -> bool:
        """Whether a rank that is about to exit has files to write or delete, and its disk lets it."""
        folder, has_unwritten = self.folder, any(saver.has_unwritten for saver in self._savers)
        return folder is not None and folder.takes_writes and (has_unwritten or folder.clearing)

    # For routers.

    def reports(self) -> tuple[TierReport, ...]:
        return tuple(tier.report() for tier in self._tiers)

    def hints(self) -> dict[str, dict[int, bool]]:
        return {tier.name: hints for tier in self._tiers if (hints := tier.hints())}

    def take_hint_changes(self) -> dict[str, dict[int, bool]]:
        return {tier.name: changes for tier in self._tiers if (changes := tier.take_hint_changes())}

    # Accounts.

    @property
    def loading(self) -> list[TextTask]:
        """The task of each load in flight."""
        return self._restorer.loading

    def check_invariants(self) -> None:
        in_jobs = (entry for job in self._in_flight if isinstance(job, Move | Read | Write) for entry in job.entries)
        staged = (entry for saver in self._savers for entry in saver.pinned())
        self.host.check_invariants(Counter([*in_jobs, *staged, *self._restorer.pinned()]))
        for saver in self._savers:
            saver.check_invariants()
        self._restorer.check_invariants()
