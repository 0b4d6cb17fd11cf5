"""One rank's part of an attempt, and the phases that it goes through."""

from dataclasses import dataclass
from enum import Enum, auto

from adapter.messages import Output, Submit, TaskEvent
from node.scheduling.lease import Lease


class Phase(Enum):
    NEW = auto()
    PULLING = auto()  # fetching what the task before it made
    QUEUED = auto()  # holds no slot and no block
    RUNNING = auto()
    HOLDING = auto()  # its work is done, and the next task is fetching it
    ENDED = auto()


_NEXT = {
    Phase.NEW: {Phase.PULLING, Phase.QUEUED, Phase.HOLDING, Phase.ENDED},
    Phase.PULLING: {Phase.QUEUED, Phase.RUNNING, Phase.ENDED},
    Phase.QUEUED: {Phase.RUNNING, Phase.ENDED},
    Phase.RUNNING: {Phase.HOLDING, Phase.ENDED},
    Phase.HOLDING: {Phase.ENDED},
    Phase.ENDED: set(),
}


@dataclass(eq=False)
class Task:
    order: Submit
    lease: Lease

    def __post_init__(self) -> None:
        self.id = self.order.task
        self.phase = Phase.NEW
        self.users = 0  # steps, copies and compilations under way; what it holds is freed only after the last

    def enter(self, phase: Phase) -> None:
        if phase not in _NEXT[self.phase]:
            raise RuntimeError(f"task {self.id} can't go from {self.phase.name} to {phase.name}")
        self.phase = phase

    def emit(self, event: TaskEvent) -> None:
        self.lease.events.append(event)
        self.lease.room_changed |= type(event) is not Output
