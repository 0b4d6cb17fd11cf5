"""Both sides of a handoff, as a state machine.

The receiver pulls chunk after chunk and writes them into blocks of its own. The sender pins nothing for it, so a
read may race with the sending leg's end. That is safe because a leg that has ended never holds again: if it still
holds after the last copy, it held during all of them. Only then does the receiver use what it pulled.
"""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from adapter.handoff import Answer, Ask, Chunk, Pending, Pull, Release, Verdict
from adapter.messages import Peer, Reason, Received, Source
from node.scheduling.scheduler import Scheduler
from node.scheduling.task import Leg, Phase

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
class Intake:
    """A leg's pulling, so far."""

    leg: Leg
    source: Source
    next: int
    heard: float
    last: Chunk | None = None
    copies: int = 0
    size: int = 0
    transport: str = "tcp"


@dataclass(slots=True)
class Copy:
    """Asks that a chunk's blocks be written into ours, and `Exchange.copied` be called then."""

    intake: Intake
    chunk: Chunk
    into: list[int]
    data: Any  # what came with the chunk, if anything


@dataclass(slots=True)
class _Parked:
    peer: Peer
    pull: Pull
    told: float


Effect = SendAsk | SendAnswer | Copy


class Exchange:
    def __init__(self, scheduler: Scheduler[Any, Any, Any]) -> None:
        self._scheduler = scheduler
        self._parked: dict[str, _Parked] = {}  # both by the sending leg's id
        self._intakes: dict[str, Intake] = {}
        self.effects: list[Effect] = []
        self.transports: dict[str, str] = {}

    def on_ask(self, peer: Peer, ask: Ask, now: float) -> None:
        leg = self._held(ask)
        if leg and isinstance(ask, Pull):
            self._parked[ask.leg] = _Parked(peer, ask, now)
            return
        held = leg is not None and leg.phase is Phase.HOLDING
        self.effects.append(SendAnswer(peer, Verdict(ask.leg, held)))
        if held:
            self._scheduler.finish(leg)

    def _held(self, ask: Ask) -> Leg | None:
        leg: Leg | None = self._scheduler.live(ask.leg)
        if leg and ask.boot_id == self._scheduler.identity.boot_id and leg.order.hands_off:
            return leg if hmac.compare_digest(ask.key, leg.order.key) else None
        return None

    def announce(self) -> None:
        """Answers each pull for which there is news."""
        for leg_id, parked in list(self._parked.items()):
            leg = self._scheduler.live(leg_id)
            if answer := self._scheduler.chunk(leg, parked.pull.start) if leg else Verdict(leg_id, held=False):
                del self._parked[leg_id]
                self.effects.append(SendAnswer(parked.peer, answer, parked.pull.inline))

    def begin(self, leg: Leg, source: Source, now: float) -> None:
        self._intakes[source.leg] = intake = Intake(leg, source, self._scheduler.first_missing(leg), now)
        self._pull(intake, self._scheduler.awaited(leg))

    def on_answer(self, answer: Answer, data: Any, now: float) -> None:
        intake = self._intakes.get(answer.leg)
        if intake is None or intake.leg.phase is not Phase.PULLING:
            return  # late: the blocks may have a new owner
        intake.heard = now
        match answer:
            case Chunk() if answer.start == intake.next and not intake.last:
                self._take(intake, answer, data)
            case Verdict():
                self._conclude(intake, answer.held)
            case Pending() | Chunk():
                pass

    def _take(self, intake: Intake, chunk: Chunk, data: Any) -> None:
        into = self._scheduler.place(intake.leg, chunk)
        if into is None:
            return self._abort(intake, "sent a chunk that doesn't fit")
        intake.next += len(into)
        intake.size += len(chunk.parcel or b"")
        if chunk.last:
            intake.last = chunk
        else:
            self._pull(intake)  # before the copy, so that the two overlap
        if into:
            intake.copies += 1
            intake.leg.users += 1
            self.effects.append(Copy(intake, chunk, into, data))
        self._release_if_copied(intake)

    def copied(self, copy: Copy, transport: str | None, now: float) -> None:
        """`transport` is None if the copy failed."""
        intake = copy.intake
        intake.copies -= 1
        intake.heard = now
        if transport is None:
            self._abort(intake, "sent blocks that could not be read")
        elif intake.leg.phase is Phase.PULLING:
            intake.size += len(copy.into) * self._scheduler.identity.block_bytes
            intake.transport = self.transports[intake.source.rank_id] = transport
            self._release_if_copied(intake)
        self._scheduler.unpin(intake.leg)

    def stalled(self, copy: Copy) -> None:
        """The leg gives up on a copy that can't be called back. Its blocks stay pinned until `copied`."""
        self._abort(copy.intake, f"has sent no blocks for {SILENCE_SECONDS:g} s")

    def _conclude(self, intake: Intake, held: bool) -> None:
        if not held or not intake.last or intake.copies:
            return self._abort(intake, "no longer holds what this leg was pulling")
        del self._intakes[intake.source.leg]
        self.transports.setdefault(intake.source.rank_id, intake.transport)
        self._scheduler.count(self._scheduler.metrics.handoff_bytes, intake.size, intake.transport)
        intake.leg.emit(Received(intake.leg.id, intake.size, intake.transport))
        self._scheduler.pulled(intake.leg, intake.last)

    def _pull(self, intake: Intake, awaited: Sequence[int] = ()) -> None:
        source = intake.source
        pull = Pull(source.leg, source.boot_id, intake.leg.order.key, intake.next)
        self.effects.append(SendAsk(source, pull, awaited))

    def _release_if_copied(self, intake: Intake) -> None:
        if intake.last and not intake.copies:
            source = intake.source
            self.effects.append(SendAsk(source, Release(source.leg, source.boot_id, intake.leg.order.key)))

    def _abort(self, intake: Intake, why: str) -> None:
        if intake.leg.phase is Phase.PULLING:
            self._scheduler.give_back(intake.leg, Reason.HANDOFF, f"{intake.source.address} {why}")

    def tick(self, now: float) -> None:
        for leg_id, parked in self._parked.items():
            if now - parked.told >= PENDING_SECONDS:
                parked.told = now
                self.effects.append(SendAnswer(parked.peer, Pending(leg_id)))
        for leg_id, intake in list(self._intakes.items()):
            if now - intake.heard > SILENCE_SECONDS and not intake.copies:
                self._abort(intake, f"has not answered for {SILENCE_SECONDS:g} s")
            if intake.leg.phase is Phase.ENDED:
                del self._intakes[leg_id]
