"""Both sides of a handoff, as a state machine with no I/O.

The receiver pulls chunk after chunk and copies them into its own blocks. The sender pins nothing for it, so a copy may
race with the sending task's end, and read blocks that have a new owner. To be safe, the receiver asks after its last
copy whether the sender still holds the task. A task that has ended never comes back, so a yes covers every copy. Only
then does the receiver use what it pulled.
"""

import hmac
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from adapter.handoff import Answer, Ask, Chunk, Edges, Pending, Pull, Release, Verdict
from adapter.messages import Peer, Reason, Received, Source
from node.scheduling.pull_speeds import PullSpeeds
from node.scheduling.scheduler import Scheduler
from node.scheduling.task import Phase, Task

PENDING_SECONDS = 1.0  # how often a sender that is still computing says so
SILENCE_SECONDS = 5.0  # after which a receiver gives up
# A chunk is as much as its link has been seen to move in this time. So a fast link needs few round trips, and a slow
# one shows progress long before it would count as stalled.
CHUNK_SECONDS = 0.1
OVERDUE_SECONDS = 1.0  # after which a full rank stops waiting for the blocks of an ended task's copy


@dataclass(eq=False, slots=True)
class IncomingHandoff:
    task: Task
    source: Source
    next_page: int
    heard_at: float
    expected_size: int  # in bytes
    next_tail_page: int = 0
    last: Chunk | None = None  # the final chunk, once it has come
    size: int = 0  # of what has been copied
    transport: str | None = None  # of its last copy

    def expects(self, chunk: Chunk) -> bool:
        """False for a chunk that is late or repeated."""
        tail_start = chunk.tail.start if chunk.tail else 0
        return (chunk.start, tail_start) == (self.next_page, self.next_tail_page) and not self.last


@dataclass(slots=True)
class _WaitingPull:
    """A pull for blocks that are not computed yet."""

    peer: Peer
    pull: Pull
    answered_at: float


# Effects: what the handoff loop is to do.


@dataclass(slots=True)
class SendAsk:
    source: Source
    ask: Ask
    awaited: Sequence[int] = ()  # with the first pull: our blocks, whose pages can be faulted in during prefill


@dataclass(slots=True)
class SendAnswer:
    peer: Peer
    answer: Answer
    inline: bool = False  # send the blocks' bytes with it


@dataclass(eq=False, slots=True)
class Copy:
    """Write a chunk's blocks into ours, then call `HandoffState.copied`."""

    incoming: IncomingHandoff
    chunk: Chunk
    into: list[int]
    data: Any  # what came with the chunk, which is how a virtual rank gets its bytes
    edges: Edges  # of `into`


Effect = SendAsk | SendAnswer | Copy


class HandoffState:
    def __init__(self, scheduler: Scheduler[Any, Any, Any]) -> None:
        self._scheduler = scheduler
        # Both are keyed by the id of the sender's task.
        self._waiting_pulls: dict[str, _WaitingPull] = {}
        self._incoming: dict[str, IncomingHandoff] = {}
        self._copies: set[Copy] = set()  # in flight
        self.effects: list[Effect] = []
        self.pull_speeds = PullSpeeds()

    # The sender.

    def on_ask(self, peer: Peer, ask: Ask, now: float) -> None:
        task = self._authorized_task(ask)
        if task and isinstance(ask, Pull):
            self._waiting_pulls[ask.task] = _WaitingPull(peer, ask, now)
            return
        held = task is not None and task.phase is Phase.HOLDING
        self.effects.append(SendAnswer(peer, Verdict(ask.task, held)))
        if held:
            self._scheduler.finish(task)

    def _authorized_task(self, ask: Ask) -> Task | None:
        task: Task | None = self._scheduler.live(ask.task)
        if task and ask.boot_id == self._scheduler.identity.boot_id and task.order.hands_off:
            return task if hmac.compare_digest(ask.key, task.order.key) else None
        return None

    def answer_pulls(self) -> None:
        """Answers each waiting pull whose next blocks are ready, or whose task has ended."""
        for task_id, waiting in list(self._waiting_pulls.items()):
            task = self._scheduler.live(task_id)
            if answer := self._scheduler.next_chunk(task, waiting.pull) if task else Verdict(task_id, held=False):
                del self._waiting_pulls[task_id]
                self.effects.append(SendAnswer(waiting.peer, answer, waiting.pull.inline))

    # The receiver.

    def begin(self, task: Task, source: Source, now: float) -> None:
        start, pages = self._scheduler.pages_to_pull(task)
        size = len(pages) * self._scheduler.identity.block_bytes
        self._incoming[source.task] = incoming = IncomingHandoff(task, source, start, now, size)
        self._pull(incoming, pages)

    @property
    def backlog(self) -> int:
        """The bytes that are still to be pulled."""
        return sum(max(each.expected_size - each.size, 0) for each in self._incoming.values() if not each.task.ended)

    def on_answer(self, answer: Answer, data: Any, now: float) -> None:
        incoming = self._incoming.get(answer.task)
        if incoming is None or incoming.task.phase is not Phase.PULLING:
            return  # too late: our blocks may have a new owner
        incoming.heard_at = now
        if isinstance(answer, Verdict):
            self._conclude(incoming, answer.held)
        elif isinstance(answer, Chunk) and incoming.expects(answer):
            self._on_chunk(incoming, answer, data)

    def _on_chunk(self, incoming: IncomingHandoff, chunk: Chunk, data: Any) -> None:
        into = self._scheduler.destination(incoming.task, chunk)
        if into is None:
            return self._abort(incoming, "sent a chunk that doesn't fit")
        if chunk.tail:
            incoming.next_tail_page += len(into)
        else:
            incoming.next_page += len(into) or bool(chunk.stage_output)  # a stage's output is counted in pieces
        incoming.size += len(chunk.stage_output or b"")
        if chunk.last:
            incoming.last = chunk
        else:
            self._pull(incoming)  # before the copy, so that the two overlap
        if into:
            incoming.task.copies_in_flight += 1
            self._copies.add(copy := Copy(incoming, chunk, into, data, self._scheduler.edges(incoming.task, into)))
            self.effects.append(copy)
        self._release_if_copied(incoming)

    def copied(self, copy: Copy, transport: str | None, now: float, seconds: float = 0.0) -> None:
        """`transport` is None if the copy failed. `seconds` is the copy's own time, or 0 if it was not timed."""
        incoming, task = copy.incoming, copy.incoming.task
        self._copies.remove(copy)
        task.copies_in_flight -= 1
        incoming.heard_at = now
        if task.ended:
            self._scheduler.free_if_unused(task)
        elif transport is None:
            self._abort(incoming, "sent blocks that could not be read")
        else:
            size = len(copy.into) * self._scheduler.identity.block_bytes
            incoming.size, incoming.transport = incoming.size + size, transport
            if seconds:
                self.pull_speeds.copied(incoming.source.rank_id, size, seconds, now)
            self._release_if_copied(incoming)

    def stalled(self, copy: Copy) -> None:
        """Ends the task of a copy that can't be cancelled. Its blocks stay allocated until `copied`."""
        self._abort(copy.incoming, f"has sent no blocks for {SILENCE_SECONDS:g} s")

    def _conclude(self, incoming: IncomingHandoff, held: bool) -> None:
        task = incoming.task
        if not held or not incoming.last or task.copies_in_flight:
            return self._abort(incoming, "no longer holds what this task was pulling")
        del self._incoming[incoming.source.task]
        self.pull_speeds.pulled(incoming.source.rank_id, incoming.transport)
        transport = incoming.transport or "tcp"  # with no copy, all came in the chunk's own message
        self._scheduler.count(self._scheduler.metrics.handoff_bytes, incoming.size, transport)
        task.emit(Received(task.id, incoming.size, transport))
        self._scheduler.pulled(task, incoming.last)

    def _pull(self, incoming: IncomingHandoff, awaited: Sequence[int] = ()) -> None:
        source = incoming.source
        key = incoming.task.order.key
        pull = Pull(source.task, source.boot_id, key, incoming.next_page, tail_start=incoming.next_tail_page)
        self.effects.append(SendAsk(source, pull, awaited))

    def _release_if_copied(self, incoming: IncomingHandoff) -> None:
        if incoming.last and not incoming.task.copies_in_flight:
            source = incoming.source
            self.effects.append(SendAsk(source, Release(source.task, source.boot_id, incoming.task.order.key)))

    def _abort(self, incoming: IncomingHandoff, why: str) -> None:
        if incoming.task.phase is Phase.PULLING:
            self._scheduler.give_back(incoming.task, Reason.HANDOFF, f"{incoming.source.address} {why}")

    # Both sides.

    def tick(self, now: float) -> None:
        for task_id, waiting in self._waiting_pulls.items():
            if now - waiting.answered_at >= PENDING_SECONDS:
                waiting.answered_at = now
                self.effects.append(SendAnswer(waiting.peer, Pending(task_id)))
        for task_id, incoming in list(self._incoming.items()):
            if now - incoming.heard_at > SILENCE_SECONDS and not incoming.task.copies_in_flight:
                self._abort(incoming, f"has not answered for {SILENCE_SECONDS:g} s")
            if incoming.task.ended:
                del self._incoming[task_id]
        for incoming in (copy.incoming for copy in self._copies):
            incoming.task.copy_is_overdue = incoming.task.ended and now - incoming.heard_at > OVERDUE_SECONDS

    def check_invariants(self, restoring: Iterable[Task] = ()) -> None:
        """Takes the task of each copy from a tier."""
        copies = Counter([*(copy.incoming.task for copy in self._copies), *restoring])
        for task in self._scheduler.tasks.values():
            assert task.copies_in_flight == copies[task], f"task {task.id} miscounts its copies"
        for copy in self._copies:
            _, own = self._scheduler.pages_to_pull(copy.incoming.task)
            assert set(copy.into) <= set(own), "a copy writes to blocks that are freed or shared"
