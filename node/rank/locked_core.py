"""The lock under which a rank's threads share its `RankCore`.

The step loop, the control loop and the handoff loop all drive one core. Nobody holds the lock while a model runs or a
tensor moves, so a poll never waits for either.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from adapter.clock import AwakeClock
from adapter.messages import Peer, Reply
from node.handoff.state import Effect
from node.process.mailbox import Mailbox
from node.rank.core import RankCore
from node.scheduling.task import Task


class LockedCore:
    def __init__(self, core: RankCore, prepare: Callable[[str, Any], None] | None) -> None:
        """`prepare` does a task's slow set-up, such as compiling its grammar, on a thread of its own."""
        self.replies = Mailbox[tuple[Peer, Reply]]()  # for the control loop to send
        self.effects = Mailbox[Effect]()  # for the handoff loop to carry out
        self.changed = threading.Event()  # wakes the step loop
        self.step_began: float | None = None
        # Copies of the time and of the core's push interval, which may be read without the lock.
        self.now = 0.0
        self.push_interval: float | None = None
        self._core = core
        self._clock = AwakeClock()
        self._lock = threading.Lock()
        self._prepare = prepare
        self._preparers = ThreadPoolExecutor(2, "prepare")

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
            while scheduler.to_prepare:
                self._preparers.submit(self._prepare_task, scheduler.to_prepare.pop(0))
            if wake and (scheduler.tasks or scheduler.to_release):
                self.changed.set()

    def _prepare_task(self, task: Task) -> None:
        problem = None
        try:
            if self._prepare:
                self._prepare(task.id, task.order.work)
        except Exception as error:  # whatever it is, the task must not wait for ever
            problem = str(error) or type(error).__name__
        with self.acquire() as (core, _):
            core.scheduler.prepared(task, problem)
