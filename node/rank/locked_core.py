"""Where a rank's threads meet.

The step loop, the adapter and the handoff all drive one `RankCore`, under one lock. Nobody holds the lock while a
model runs or a tensor moves, so the adapter never waits for either.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

from adapter.clock import AwakeClock
from adapter.messages import Peer, Reply
from node.handoff.state import Effect
from node.process.mailbox import Mailbox
from node.rank.core import RankCore
from node.scheduling.task import Task


class Runner(Protocol):
    def run(self, step: Any) -> list[Any]: ...

    def release(self, task: str) -> None: ...


@runtime_checkable
class QueuingRunner(Runner, Protocol):
    """One that can queue a step on its device, and collect the results later."""

    @property
    def looks_ahead(self) -> bool: ...

    def launch(self, step: Any) -> Callable[[], list[Any]]: ...

    def overlaps(self, step: Any) -> bool: ...


class LockedCore:
    def __init__(self, core: RankCore, prepare: Callable[[str, Any], None] | None) -> None:
        self.replies = Mailbox[tuple[Peer, Reply]]()
        self.effects = Mailbox[Effect]()
        self.changed = threading.Event()  # the step loop may have something to do
        self.step_began: float | None = None
        self.now = 0.0  # as of the latest turn
        self.pace: float | None = None  # the core's, as of the latest turn
        self._core = core
        self._clock = AwakeClock()
        self._lock = threading.Lock()
        self._prepare = prepare
        self._compiler = ThreadPoolExecutor(2, "prepare")

    @contextmanager
    def turn(self, *, wake: bool = True) -> Iterator[tuple[RankCore, float]]:
        """The core and the time. Afterwards, whatever it decided is passed to the thread that carries it out."""
        core, scheduler = self._core, self._core.scheduler
        with self._lock:
            self.now = self._clock()
            yield core, self.now
            if replies := core.flush(self.now):
                self.replies.put(replies)
            self.pace = core.pace
            if core.handoff.effects:
                self.effects.put(core.handoff.effects)
                core.handoff.effects = []
            while scheduler.to_prepare:
                self._compiler.submit(self._compile, scheduler.to_prepare.pop(0))
            if wake and (scheduler.tasks or scheduler.to_release):
                self.changed.set()

    def _compile(self, task: Task) -> None:
        problem = None
        try:
            if self._prepare:
                self._prepare(task.id, task.order.work)
        except Exception as error:  # whatever it is, the task must not wait for ever
            problem = str(error) or type(error).__name__
        with self.turn() as (core, _):
            core.scheduler.prepared(task, problem)
