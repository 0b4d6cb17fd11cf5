"""The lock under which a rank's threads share its `RankCore`.

The step loop, the control loop and the handoff loop all drive one core. Nobody holds the lock while a model runs or a
tensor moves, so a poll never waits for either.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

from adapter.clock import AwakeClock
from adapter.messages import Peer, Reply
from node.handoff.state import Effect
from node.process.mailbox import Mailbox
from node.rank.core import RankCore
from node.scheduling.task import Task
from node.tiers.jobs import LANES, Job


class LockedCore:
    def __init__(self, core: RankCore, prepare: Callable[[str, Any], Future[Any]] | None) -> None:
        """`prepare` starts what a task must wait for, such as compiling its grammar, on another thread."""
        self.replies = Mailbox[tuple[Peer, Reply]]()  # for the control loop to send
        self.effects = Mailbox[Effect]()  # for the handoff loop to carry out
        self.tier_jobs = {lane: SimpleQueue[Job]() for lane in LANES}  # for the tiers' threads
        self.changed = threading.Event()  # wakes the step loop
        self.step_began: float | None = None
        # Copies of the time and of the core's push interval, which may be read without the lock.
        self.now = 0.0
        self.push_interval: float | None = None
        self._core = core
        self._clock = AwakeClock()
        self._lock = threading.Lock()
        self._prepare = prepare

    @contextmanager
    def acquire(self, *, wake: bool = True) -> Iterator[tuple[RankCore, float]]:
        """Gives the core and the time. On the way out, what the core decided goes to the thread that carries it out."""
        core, scheduler = self._core, self._core.scheduler
        with self._lock:
            self.now = self._clock()
            yield core, self.now
            if replies := core.flush(self.now):
                self.replies.put(replies)
            self.push_interval = core.push_interval
            if core.handoff.effects:
                self.effects.put(core.handoff.effects)
                core.handoff.effects = []
            while core.tiers and core.tiers.jobs:
                job = core.tiers.jobs.pop(0)
                self.tier_jobs[job.lane].put(job)
            # Under the lock, so that the runner can't be told to release a task before it has begun to prepare it.
            tasks, scheduler.to_prepare = scheduler.to_prepare, []
            prepare = self._prepare
            preparing = [(task, prepare(task.id, task.preparation)) for task in tasks if prepare and not task.ended]
            if wake and (scheduler.tasks or scheduler.to_release):
                self.changed.set()
        for task, future in preparing:
            future.add_done_callback(partial(self._on_prepared, task))

    def _on_prepared(self, task: Task, future: Future[Any]) -> None:
        if not future.cancelled():
            error = future.exception()
            with self.acquire() as (core, _):
                core.scheduler.prepared(task, None if error is None else str(error) or type(error).__name__)
