"""The threads that do the jobs of a rank's tiers: one for each lane, so that a hung disk stops only its own jobs."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from node.rank.handoff_loop import HandoffLoop
from node.rank.locked_core import LockedCore
from node.tiers.disk import Disk
from node.tiers.jobs import LANES, Fault, FolderJob, Job, Load, Save
from node.tiers.memory import HostMemory
from node.tiers.state import Tiers

log = logging.getLogger("baton.tiers")


class TierLoops:
    def __init__(
        self, locked: LockedCore, tiers: Tiers, memory: HostMemory, handoff: HandoffLoop, disk: Disk | None
    ) -> None:
        self._locked, self._tiers, self._memory, self._handoff = locked, tiers, memory, handoff
        self._disk = disk

    @property
    def loops(self) -> dict[str, Callable[[], None]]:
        return {f"tier-{lane}": partial(self._run, lane) for lane in LANES}

    def _run(self, lane: str) -> NoReturn:
        while True:
            job = self._locked.tier_jobs[lane].get()
            began = time.perf_counter()
            self._do(job)
            job.seconds = time.perf_counter() - began
            with self._locked.acquire() as (_, now):
                self._tiers.done(job, now)

    def _do(self, job: Job) -> None:
        if isinstance(job, FolderJob):
            assert self._disk is not None
            return self._disk.run(job)
        try:
            if isinstance(job, Save):
                self._memory.save(job, self._handoff.offer)
            elif isinstance(job, Load):
                self._memory.load(job, self._handoff.pull)
        except (OSError, ValueError, RuntimeError) as error:  # torch raises the last
            job.fault = Fault.IO
            log.warning("can't %s cached blocks: %s", job.lane, error)
