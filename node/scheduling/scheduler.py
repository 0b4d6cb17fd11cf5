"""What the text and image schedulers share: a table of legs, and the one way in which a leg ends."""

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
from node.scheduling.task import Leg, Phase

SMOOTHING = 0.2  # the weight of the latest step in a measured speed


class _Row(Protocol):
    @property
    def leg(self) -> str: ...


class Step(Protocol):
    @property
    def rows(self) -> Sequence[_Row]: ...


L = TypeVar("L", bound=Leg)
S = TypeVar("S", bound=Step)
R = TypeVar("R")


class Scheduler(ABC, Generic[L, S, R]):
    """A state machine with no sockets, clocks or tensors. It plans steps `S`, whose rows give results `R`."""

    def __init__(self, identity: Payload, slots: int, speeds: dict[Stage, float]) -> None:
        self.identity = identity
        self.slots = slots
        self.speeds = dict(speeds)
        self.metrics = RankMetrics()
        self.legs: dict[str, L] = {}  # with those that have ended but are still in use
        self.queue: dict[str, L] = {}
        self.admitted: dict[str, L] = {}  # each holds a slot; oldest first
        self.to_prepare: list[L] = []  # for the runner, off the step loop
        self.to_release: list[str] = []  # for the runner, between steps

    @property
    def labels(self) -> tuple[str, str, str]:
        return self.identity.model, self.identity.splitwise_role, self.identity.rank_id

    def count(self, counter: Counter, amount: int, *more: str) -> None:
        counter.labels(*self.labels, *more).inc(amount)

    def live(self, leg_id: str) -> L | None:
        leg = self.legs.get(leg_id)
        return leg if leg and leg.phase is not Phase.ENDED else None

    def submit(self, order: Submit, lease: Lease) -> L | None:
        """Gives the leg, unless it was turned down at once."""
        if order.leg in self.legs:
            return None
        if problem := self._problem(order):
            lease.events.append(Returned(order.leg, Reason.INVALID, problem))
            return None
        leg = self.legs[order.leg] = self._new_leg(order, lease)
        self._take(leg)
        return self.live(leg.id)

    def finish(self, leg: L) -> None:
        leg.emit(Done(leg.id))
        self.drop(leg)

    def give_back(self, leg: L, reason: Reason, message: str = "") -> None:
        leg.emit(Returned(leg.id, reason, message))
        self.count(self.metrics.returned, 1, reason)
        self.drop(leg)

    def drop(self, leg: L) -> None:
        leg.enter(Phase.ENDED)
        self.queue.pop(leg.id, None)
        leg.users += 1
        self.unpin(leg)

    def unpin(self, leg: L) -> None:
        leg.users -= 1
        if leg.phase is Phase.ENDED and not leg.users:
            del self.legs[leg.id]
            self.admitted.pop(leg.id, None)
            self.to_release.append(leg.id)
            self._free(leg)
            leg.lease.room_changed = True

    def fail(self, step: S, message: str) -> None:
        """The step raised. The router finds out which of its requests is to blame."""
        for row in step.rows:
            leg = self.legs[row.leg]
            if leg.phase is not Phase.ENDED:
                self.give_back(leg, Reason.ERROR, message)
            self.unpin(leg)

    def complete(self, step: S, results: Sequence[R], seconds: float) -> None:
        self.metrics.batch_size.labels(*self.labels).observe(len(results))
        self.metrics.step_seconds.labels(*self.labels).observe(seconds)
        self._apply(step, results, max(seconds, 1e-6))
        for row in step.rows:
            self.unpin(self.legs[row.leg])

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

    def _enqueue(self, leg: L) -> None:
        leg.enter(Phase.QUEUED)
        self.queue[leg.id] = leg

    def _measure(self, stage: Stage, speed: float) -> None:
        # The mean is taken over times, so that one very short step can't inflate it.
        known = self.speeds.get(stage, speed)
        self.speeds[stage] = 1 / ((1 - SMOOTHING) / known + SMOOTHING / speed)

    def set_role(self, role: Role) -> None:
        """Does nothing on a rank whose weights fix its role."""

    def resume(self, leg: L, order: Continue) -> None:
        """Does nothing for a leg that waits for no token."""

    def prepared(self, leg: L, problem: str | None) -> None:
        if problem and leg.phase is not Phase.ENDED:
            self.give_back(leg, Reason.INVALID, problem)
        self.unpin(leg)

    def hints(self) -> Iterable[int]:
        """The prefixes that it has cached."""
        return ()

    def hint_changes(self) -> list[tuple[int, bool]]:
        """Those cached or evicted since the last call."""
        return []

    @abstractmethod
    def plan(self) -> S | None:
        """The next step, with its legs pinned. It may be called again before that step is complete."""

    @abstractmethod
    def chunk(self, leg: L, start: int) -> Chunk | None:
        """What a puller that has `start` blocks can take now."""

    @abstractmethod
    def first_missing(self, leg: L) -> int:
        """The block from which a leg pulls."""

    def awaited(self, leg: L) -> list[int]:
        """The blocks that what it pulls may go into."""
        return []

    @abstractmethod
    def place(self, leg: L, chunk: Chunk) -> list[int] | None:
        """The blocks that a chunk goes into, or None if it can't be this leg's."""

    @abstractmethod
    def pulled(self, leg: L, last: Chunk) -> None:
        """The sender has confirmed all that the leg pulled."""

    @abstractmethod
    def _problem(self, order: Submit) -> str | None: ...

    @abstractmethod
    def _new_leg(self, order: Submit, lease: Lease) -> L: ...

    @abstractmethod
    def _take(self, leg: L) -> None: ...

    @abstractmethod
    def _free(self, leg: L) -> None: ...

    @abstractmethod
    def _apply(self, step: S, results: Sequence[R], seconds: float) -> None: ...

    @abstractmethod
    def _load(self) -> Payload: ...
