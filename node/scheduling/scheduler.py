"""What every scheduler has: the table of tasks, the steps in flight, and how a task ends."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import prometheus_client
from msgspec import structs

from adapter.abilities import Ability
from adapter.handoff import Chunk, Edges, Pull
from adapter.hashes import HintState
from adapter.messages import Done, Reason, Returned, Submit
from adapter.payload import Payload
from adapter.roles import Role, Stage
from metrics.rank import RankMetrics
from node.scheduling.lease import Lease
from node.scheduling.lora_slots import LoraSlots
from node.scheduling.task import Phase, Task
from node.scheduling.turns import Turns


class _Row(Protocol):
    @property
    def task(self) -> str: ...


class Step(Protocol):
    @property
    def rows(self) -> Sequence[_Row]: ...


T = TypeVar("T", bound=Task)
S = TypeVar("S", bound=Step)
R = TypeVar("R")


class Scheduler(ABC, Generic[T, S, R]):
    """A state machine with no sockets, clocks or tensors. It puts tasks `T` in steps `S`, which give results `R`."""

    def __init__(self, identity: Payload, slots: int, speeds: dict[Stage, float]) -> None:
        # The fields of the payload that don't depend on the load.
        self.identity = structs.replace(identity, abilities=tuple(Ability))
        self.slots = slots
        self.speeds = dict(speeds)
        self.prompt_seconds = 0.0  # spent on prompts since the core last took the count
        self.metrics = RankMetrics()
        self.tasks: dict[str, T] = {}  # including those that have ended but are still in use
        self.waiting: dict[str, T] = {}
        self.admitted: dict[str, T] = {}  # each holds a slot and its blocks; oldest first
        self.in_flight: deque[S] = deque()  # scheduled and not yet complete; oldest first
        self.to_prepare: list[T] = []  # each waits for work that the runner does off the step loop
        self.to_release: list[str] = []  # for the runner to forget, between steps
        self.loras = LoraSlots(identity.max_loras)
        self._turns = Turns()

    @property
    def labels(self) -> tuple[str, str, str]:
        return self.identity.model, self.identity.splitwise_role, self.identity.rank_id

    @property
    def free_slots(self) -> int:
        return self.slots - len(self.admitted)

    def count(self, counter: prometheus_client.Counter, amount: int, *more: str) -> None:
        counter.labels(*self.labels, *more).inc(amount)

    # The life of a task.

    def live(self, task_id: str) -> T | None:
        task = self.tasks.get(task_id)
        return task if task and not task.ended else None

    def live_tasks(self) -> list[T]:
        return [task for task in self.tasks.values() if not task.ended]

    def submit(self, order: Submit, lease: Lease) -> T | None:
        """Returns the task, unless it was turned down at once."""
        if order.task in self.tasks:
            return None
        if problem := self._validate(order):
            lease.events.append(Returned(order.task, Reason.INVALID, problem))
            return None
        task = self.tasks[order.task] = self._new_task(order, lease)
        self._add(task)
        return self.live(task.id)

    def enqueue(self, task: T) -> None:
        task.enter(Phase.WAITING)
        self.waiting[task.id] = task

    def prepare(self, task: T) -> None:
        """Has the runner start on the task's `preparation`, off the step loop. `prepared` says that it is done."""
        task.preparing = True
        self.to_prepare.append(task)

    def prepared(self, task: T, problem: str | None) -> None:
        task.preparing = False
        if problem and not task.ended:
            self.give_back(task, Reason.INVALID, problem)

    def finish(self, task: T) -> None:
        task.emit(Done(task.id))
        self.abort(task)

    def give_back(self, task: T, reason: Reason, message: str = "") -> None:
        """Ends a task unfinished. Its router decides whether and where the request goes on."""
        task.emit(Returned(task.id, reason, message))
        self.count(self.metrics.returned, 1, reason)
        self.abort(task)

    def abort(self, task: T) -> None:
        task.enter(Phase.ENDED)
        self.waiting.pop(task.id, None)
        self.free_if_unused(task)

    def free_if_unused(self, task: T) -> None:
        """The one place where a task's slot and blocks are freed."""
        if task.ended and not task.in_use:
            del self.tasks[task.id]
            self.admitted.pop(task.id, None)
            self.to_release.append(task.id)
            self._free(task)
            if task.lora:
                self.loras.release(task.lora)
            task.lease.payload_due = True

    # Steps.

    def schedule(self) -> S | None:
        """The next step. It may be called again before that step is complete (overlap scheduling)."""
        if step := self._schedule():
            self.in_flight.append(step)
        return step

    def complete(self, step: S, results: Sequence[R], seconds: float) -> None:
        self.metrics.batch_size.labels(*self.labels).observe(len(results))
        self.metrics.step_seconds.labels(*self.labels).observe(seconds)
        self._update(step, results, max(seconds, 1e-6))
        self._retire(step)

    def fail(self, step: S, message: str) -> None:
        """The step raised, so all its tasks go back. The router works out which request is to blame."""
        for row in step.rows:
            if task := self.live(row.task):
                self.give_back(task, Reason.ERROR, message)
        self._retire(step)

    def _retire(self, step: S) -> None:
        if self.in_flight.popleft() is not step:
            raise RuntimeError("steps must end in the order in which they were scheduled")
        for row in step.rows:
            task = self.tasks[row.task]
            task.steps_in_flight -= 1
            self.free_if_unused(task)

    # Accounts.

    def payload(self) -> Payload:
        payload = self._load()
        return structs.replace(
            payload,
            available_resource=payload.block_num / payload.max_block_num,
            available_batch=self.free_slots,
            max_batch_size=min(self.free_slots, payload.max_batch_size),
            unhandled_request_num=len(self.waiting),
            running_request_num=len(self.admitted),
            speeds=dict(self.speeds),
        )

    def check_invariants(self) -> None:
        assert self.free_slots >= 0, "more tasks are admitted than there are slots"
        self.loras.check_invariants(task.lora for task in self.tasks.values() if task.lora)
        rows = Counter(row.task for step in self.in_flight for row in step.rows)
        assert {*self.waiting, *self.admitted, *rows} <= self.tasks.keys(), "a freed task is still listed"
        for task in self.tasks.values():
            assert task.steps_in_flight == rows[task.id], f"task {task.id} miscounts its steps"
            assert (task.phase is Phase.WAITING) == (task.id in self.waiting), f"task {task.id} is in the wrong queue"
            assert task.phase is not Phase.RUNNING or task.id in self.admitted, f"task {task.id} runs without a slot"
            assert task.in_use or not task.ended, f"task {task.id} has ended, and was not freed"

    # What only a text scheduler does.

    def set_role(self, role: Role) -> None:
        """Does nothing on a rank whose weights fix its role."""

    def add_first_token(self, task: T, token: int) -> None:
        """Gives a decode task the token that the prefill rank sampled."""

    def reset_prefix_cache(self) -> None:
        """Forgets every cached prefix. Tasks keep the blocks that they hold."""

    def predicted_seconds(self) -> float | None:
        """How long the steps in flight should take at most, if that can be told."""
        return None

    def hints(self) -> dict[int, HintState]:
        """The state of every cached prefix that routers hear of."""
        return {}

    def take_hint_changes(self) -> dict[int, HintState]:
        """The hints whose state has changed since the last call."""
        return {}

    # For the handoff.

    @abstractmethod
    def next_chunk(self, task: T, pull: Pull) -> Chunk | None:
        """On the sender: what the receiver can have now."""

    def pages_to_pull(self, task: T) -> tuple[int, list[int]]:
        """On the receiver: the index of the first page that the task lacks, and all the pages that a pull may fill."""
        return 0, []

    @abstractmethod
    def destination(self, task: T, chunk: Chunk) -> list[int] | None:
        """On the receiver: the pages that a chunk goes into, or None if it doesn't fit this task."""

    def edges(self, task: T, pages: Sequence[int]) -> Edges:
        """On the receiver: those of a chunk's `destination`."""
        return Edges()

    @abstractmethod
    def pulled(self, task: T, last: Chunk) -> None:
        """On the receiver: the sender has confirmed all that the task pulled."""

    # What each scheduler defines.

    @abstractmethod
    def _validate(self, order: Submit) -> str | None:
        """Why no rank like this one could run the order, if so."""

    @abstractmethod
    def _new_task(self, order: Submit, lease: Lease) -> T: ...

    @abstractmethod
    def _add(self, task: T) -> None:
        """Moves a new task to its first phase."""

    @abstractmethod
    def _free(self, task: T) -> None: ...

    @abstractmethod
    def _schedule(self) -> S | None:
        """Builds a step, and counts it in the `steps_in_flight` of each of its tasks."""

    @abstractmethod
    def _update(self, step: S, results: Sequence[R], seconds: float) -> None: ...

    @abstractmethod
    def _load(self) -> Payload:
        """The identity, with the fields of the load that depend on the kind of model."""
