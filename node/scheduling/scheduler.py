"""What the text and image schedulers share: a table of tasks, and the one way in which a task ends."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Generic, Protocol, TypeVar

from msgspec import structs
from prometheus_client import Counter

from adapter.handoff import Chunk
from adapter.messages import Continue, Done, Reason, Returned, Submit
from adapter.payload import Payload
from adapter.roles import Role, Stage
from metrics.rank import RankMetrics
from node.scheduling.lease import Lease
from node.scheduling.task import Phase, Task

SMOOTHING = 0.2  # the weight of the latest step in a measured speed


class _Row(Protocol):
    @property
    def task(self) -> str: ...


class Step(Protocol):
    @property
    def rows(self) -> Sequence[_Row]: ...


L = TypeVar("L", bound=Task)
S = TypeVar("S", bound=Step)
R = TypeVar("R")


class Scheduler(ABC, Generic[L, S, R]):
    """A state machine with no sockets, clocks or tensors. It plans steps `S`, whose rows give results `R`."""

    def __init__(self, identity: Payload, slots: int, speeds: dict[Stage, float]) -> None:
        self.identity = identity
        self.slots = slots
        self.speeds = dict(speeds)
        self.metrics = RankMetrics()
        self.tasks: dict[str, L] = {}  # with those that have ended but are still in use
        self.queue: dict[str, L] = {}
        self.admitted: dict[str, L] = {}  # each holds a slot; oldest first
        self.to_prepare: list[L] = []  # for the runner, off the step loop
        self.to_release: list[str] = []  # for the runner, between steps

    @property
    def labels(self) -> tuple[str, str, str]:
        return self.identity.model, self.identity.splitwise_role, self.identity.rank_id

    def count(self, counter: Counter, amount: int, *more: str) -> None:
        counter.labels(*self.labels, *more).inc(amount)

    def live(self, task_id: str) -> L | None:
        task = self.tasks.get(task_id)
        return task if task and task.phase is not Phase.ENDED else None

    def submit(self, order: Submit, lease: Lease) -> L | None:
        """Gives the task, unless it was turned down at once."""
        if order.task in self.tasks:
            return None
        if problem := self._problem(order):
            lease.events.append(Returned(order.task, Reason.INVALID, problem))
            return None
        task = self.tasks[order.task] = self._new_task(order, lease)
        self._take(task)
        return self.live(task.id)

    def finish(self, task: L) -> None:
        task.emit(Done(task.id))
        self.drop(task)

    def give_back(self, task: L, reason: Reason, message: str = "") -> None:
        task.emit(Returned(task.id, reason, message))
        self.count(self.metrics.returned, 1, reason)
        self.drop(task)

    def drop(self, task: L) -> None:
        task.enter(Phase.ENDED)
        self.queue.pop(task.id, None)
        task.users += 1
        self.unpin(task)

    def unpin(self, task: L) -> None:
        task.users -= 1
        if task.phase is Phase.ENDED and not task.users:
            del self.tasks[task.id]
            self.admitted.pop(task.id, None)
            self.to_release.append(task.id)
            self._free(task)
            task.lease.room_changed = True

    def fail(self, step: S, message: str) -> None:
        """The step raised. The router finds out which of its requests is to blame."""
        for row in step.rows:
            task = self.tasks[row.task]
            if task.phase is not Phase.ENDED:
                self.give_back(task, Reason.ERROR, message)
            self.unpin(task)

    def complete(self, step: S, results: Sequence[R], seconds: float) -> None:
        self.metrics.batch_size.labels(*self.labels).observe(len(results))
        self.metrics.step_seconds.labels(*self.labels).observe(seconds)
        self._apply(step, results, max(seconds, 1e-6))
        for row in step.rows:
            self.unpin(self.tasks[row.task])

    def payload(self) -> Payload:
        payload = self._load()
        free = self.slots - len(self.admitted)
        return structs.replace(
            payload,
            available_resource=payload.block_num / payload.max_block_num,
            available_batch=free,
            max_batch_size=min(free, payload.max_batch_size),
            unhandled_request_num=len(self.queue),
            running_request_num=len(self.admitted),
            speeds=dict(self.speeds),
        )

    def _enqueue(self, task: L) -> None:
        task.enter(Phase.QUEUED)
        self.queue[task.id] = task

    def _measure(self, stage: Stage, speed: float) -> None:
        # The mean is taken over times, so that one very short step can't inflate it.
        known = self.speeds.get(stage, speed)
        self.speeds[stage] = 1 / ((1 - SMOOTHING) / known + SMOOTHING / speed)

    def set_role(self, role: Role) -> None:
        """Does nothing on a rank whose weights fix its role."""

    def resume(self, task: L, order: Continue) -> None:
        """Does nothing for a task that waits for no token."""

    def prepared(self, task: L, problem: str | None) -> None:
        if problem and task.phase is not Phase.ENDED:
            self.give_back(task, Reason.INVALID, problem)
        self.unpin(task)

    def hints(self) -> Iterable[int]:
        """The prefixes that it has cached."""
        return ()

    def hint_changes(self) -> list[tuple[int, bool]]:
        """Those cached or evicted since the last call."""
        return []

    @abstractmethod
    def schedule(self) -> S | None:
        """The next step, with its tasks pinned. It may be called again before that step is complete."""

    @abstractmethod
    def chunk(self, task: L, start: int) -> Chunk | None:
        """What a puller that has `start` blocks can take now."""

    @abstractmethod
    def first_missing(self, task: L) -> int:
        """The block from which a task pulls."""

    def awaited(self, task: L) -> list[int]:
        """The blocks that what it pulls may go into."""
        return []

    @abstractmethod
    def place(self, task: L, chunk: Chunk) -> list[int] | None:
        """The blocks that a chunk goes into, or None if it can't be this task's."""

    @abstractmethod
    def pulled(self, task: L, last: Chunk) -> None:
        """The sender has confirmed all that the task pulled."""

    @abstractmethod
    def _problem(self, order: Submit) -> str | None: ...

    @abstractmethod
    def _new_task(self, order: Submit, lease: Lease) -> L: ...

    @abstractmethod
    def _take(self, task: L) -> None: ...

    @abstractmethod
    def _free(self, task: L) -> None: ...

    @abstractmethod
    def _apply(self, step: S, results: Sequence[R], seconds: float) -> None: ...

    @abstractmethod
    def _load(self) -> Payload: ...
