"""A task: one rank's part of a request's attempt. docs/architecture.md draws its phases."""

from enum import Enum, auto

from adapter.messages import Output, Submit, TaskEvent
from node.scheduling.lease import Lease
from node.scheduling.lora_slots import LoraSlot


class Phase(Enum):
    NEW = auto()
    PULLING = auto()  # copying in what the previous stage made on another rank, or a prefix from a tier
    WAITING = auto()  # queued, with no slot and no block
    RUNNING = auto()
    HOLDING = auto()  # done computing; it keeps its tensors until the next rank has pulled them
    ENDED = auto()


_NEXT = {
    Phase.NEW: {Phase.PULLING, Phase.WAITING, Phase.HOLDING, Phase.ENDED},
    Phase.PULLING: {Phase.WAITING, Phase.RUNNING, Phase.HOLDING, Phase.ENDED},
    Phase.WAITING: {Phase.PULLING, Phase.RUNNING, Phase.ENDED},
    Phase.RUNNING: {Phase.HOLDING, Phase.ENDED},
    Phase.HOLDING: {Phase.ENDED},
    Phase.ENDED: set(),
}


class Task:
    def __init__(self, order: Submit, lease: Lease) -> None:
        self.id = order.task
        self.order = order
        self.request = order.tenant, order.request_id  # names the HTTP request, which may have many tasks
        self.lease = lease
        self.phase = Phase.NEW
        self.lora: LoraSlot | None = None  # it holds its adapter's slot until it is freed
        # Work on other threads that uses the task. Even after it has ended, its blocks are freed only when this has.
        self.steps_in_flight = 0
        self.copies_in_flight = 0
        self.copy_is_overdue = False  # it has ended, and a copy may keep its blocks for ever
        self.preparing = False  # it waits for the runner to compile its grammar, finish a mask, or process a picture
        self.preparation: object = order.work  # what the runner is given for that: the work, or the picture

    @property
    def ended(self) -> bool:
        return self.phase is Phase.ENDED

    @property
    def in_use(self) -> bool:
        return bool(self.steps_in_flight or self.copies_in_flight)

    def enter(self, phase: Phase) -> None:
        if phase not in _NEXT[self.phase]:
            raise RuntimeError(f"task {self.id} can't go from {self.phase.name} to {phase.name}")
        self.phase = phase

    def emit(self, event: TaskEvent) -> None:
        """Queues an event for the task's router. Any but an output may change the rank's load."""
        self.lease.events.append(event)
        self.lease.payload_due |= not isinstance(event, Output)
