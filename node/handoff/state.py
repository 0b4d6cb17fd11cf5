"""Both sides of a handoff, as a state machine.

The receiver pulls chunk after chunk and writes them into blocks of its own. The sender pins nothing for it, so a
read may race with the sending task's end. That is safe because a task that has ended never holds again: if it still
holds after the last copy, it held during all of them. Only then does the receiver use what it pulled.
"""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from adapter.handoff import Answer, Ask, Chunk, Pending, Pull, Release, Verdict
from adapter.messages import Peer, Reason, Received, Source
from node.scheduling.scheduler import Scheduler
from node.scheduling.task import Phase, Task

PENDING_SECONDS = 1.0
SILENCE_SECONDS = 5.0


@dataclass(slots=True)
class SendAsk:
    source: Source
    ask: Ask
    awaited: Sequence[int] = ()  # with the first pull: the blocks that can be made ready while the sender computes


@dataclass(slots=True)
class SendAnswer:
    peer: Peer
    answer: Answer
    inline: bool = False


@dataclass(eq=False, slots=True)
class IncomingHandoff:
    """A task's pulling, so far."""

    task: Task
    source: Source
    next: int
    heard: float
    last: Chunk | None = None
    copies: int = 0
    size: int = 0
    transport: str = "tcp"


@dataclass(slots=True)
class Copy:
    """Asks that a chunk's blocks be written into ours, and `HandoffState.copied` be called then."""

    incoming: IncomingHandoff
    chunk: Chunk
    into: list[int]
    data: Any  # what came with the chunk, if anything


@dataclass(slots=True)
class _Parked:
    peer: Peer
    pull: Pull
    told: float


Effect = SendAsk | SendAnswer | Copy


class HandoffState:
    def __init__(self, scheduler: Scheduler[Any, Any, Any]) -> None:
        self._scheduler = scheduler
        self._parked: dict[str, _Parked] = {}  # both by the sending task's id
        self._incoming: dict[str, IncomingHandoff] = {}
        self.effects: list[Effect] = []
        self.transports: dict[str, str] = {}

    def on_ask(self, peer: Peer, ask: Ask, now: float) -> None:
        task = self._held(ask)
        if task and isinstance(ask, Pull):
            self._parked[ask.task] = _Parked(peer, ask, now)
            return
        held = task is not None and task.phase is Phase.HOLDING
        self.effects.append(SendAnswer(peer, Verdict(ask.task, held)))
        if held:
            self._scheduler.finish(task)

    def _held(self, ask: Ask) -> Task | None:
        task: Task | None = self._scheduler.live(ask.task)
        if task and ask.boot_id == self._scheduler.identity.boot_id and task.order.hands_off:
            return task if hmac.compare_digest(ask.key, task.order.key) else None
        return None

    def announce(self) -> None:
        """Answers each pull for which there is news."""
        for task_id, parked in list(self._parked.items()):
            task = self._scheduler.live(task_id)
            if answer := self._scheduler.chunk(task, parked.pull.start) if task else Verdict(task_id, held=False):
                del self._parked[task_id]
                self.effects.append(SendAnswer(parked.peer, answer, parked.pull.inline))

    def begin(self, task: Task, source: Source, now: float) -> None:
        self._incoming[source.task] = incoming = IncomingHandoff(task, source, self._scheduler.first_missing(task), now)
        self._pull(incoming, self._scheduler.awaited(task))

    def on_answer(self, answer: Answer, data: Any, now: float) -> None:
        incoming = self._incoming.get(answer.task)
        if incoming is None or incoming.task.phase is not Phase.PULLING:
            return  # late: the blocks may have a new owner
        incoming.heard = now
        match answer:
            case Chunk() if answer.start == incoming.next and not incoming.last:
                self._take(incoming, answer, data)
            case Verdict():
                self._conclude(incoming, answer.held)
            case Pending() | Chunk():
                pass

    def _take(self, incoming: IncomingHandoff, chunk: Chunk, data: Any) -> None:
        into = self._scheduler.place(incoming.task, chunk)
        if into is None:
            return self._abort(incoming, "sent a chunk that doesn't fit")
        incoming.next += len(into)
        incoming.size += len(chunk.stage_output or b"")
        if chunk.last:
            incoming.last = chunk
        else:
            self._pull(incoming)  # before the copy, so that the two overlap
        if into:
            incoming.copies += 1
            incoming.task.users += 1
            self.effects.append(Copy(incoming, chunk, into, data))
        self._release_if_copied(incoming)

    def copied(self, copy: Copy, transport: str | None, now: float) -> None:
        """`transport` is None if the copy failed."""
        incoming = copy.incoming
        incoming.copies -= 1
        incoming.heard = now
        if transport is None:
            self._abort(incoming, "sent blocks that could not be read")
        elif incoming.task.phase is Phase.PULLING:
            incoming.size += len(copy.into) * self._scheduler.identity.block_bytes
            incoming.transport = self.transports[incoming.source.rank_id] = transport
            self._release_if_copied(incoming)
        self._scheduler.unpin(incoming.task)

    def stalled(self, copy: Copy) -> None:
        """The task gives up on a copy that can't be called back. Its blocks stay pinned until `copied`."""
        self._abort(copy.incoming, f"has sent no blocks for {SILENCE_SECONDS:g} s")

    def _conclude(self, incoming: IncomingHandoff, held: bool) -> None:
        if not held or not incoming.last or incoming.copies:
            return self._abort(incoming, "no longer holds what this task was pulling")
        del self._incoming[incoming.source.task]
        self.transports.setdefault(incoming.source.rank_id, incoming.transport)
        self._scheduler.count(self._scheduler.metrics.handoff_bytes, incoming.size, incoming.transport)
        incoming.task.emit(Received(incoming.task.id, incoming.size, incoming.transport))
        self._scheduler.pulled(incoming.task, incoming.last)

    def _pull(self, incoming: IncomingHandoff, awaited: Sequence[int] = ()) -> None:
        source = incoming.source
        pull = Pull(source.task, source.boot_id, incoming.task.order.key, incoming.next)
        self.effects.append(SendAsk(source, pull, awaited))

    def _release_if_copied(self, incoming: IncomingHandoff) -> None:
        if incoming.last and not incoming.copies:
            source = incoming.source
            self.effects.append(SendAsk(source, Release(source.task, source.boot_id, incoming.task.order.key)))

    def _abort(self, incoming: IncomingHandoff, why: str) -> None:
        if incoming.task.phase is Phase.PULLING:
            self._scheduler.give_back(incoming.task, Reason.HANDOFF, f"{incoming.source.address} {why}")

    def tick(self, now: float) -> None:
        for task_id, parked in self._parked.items():
            if now - parked.told >= PENDING_SECONDS:
                parked.told = now
                self.effects.append(SendAnswer(parked.peer, Pending(task_id)))
        for task_id, incoming in list(self._incoming.items()):
            if now - incoming.heard > SILENCE_SECONDS and not incoming.copies:
                self._abort(incoming, f"has not answered for {SILENCE_SECONDS:g} s")
            if incoming.task.phase is Phase.ENDED:
                del self._incoming[task_id]
