"""The terms on which a rank works for each router."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isclose

from msgspec import structs

from adapter.messages import CacheChanged, Event, Output, Peer, Report
from adapter.payload import Payload
from adapter.results import Token

LEASE_SECONDS = 10.0
DRIFT = 0.1  # speeds move a little with every step, and only a larger change than this share is news
SEEPAGE = 0.02  # the same for free blocks, of which a large batch takes one in every step
JITTER_SECONDS = 0.5  # speeds alone are news no more often than this


@dataclass(eq=False, slots=True)
class Lease:
    id: str
    peer: Peer
    expires: float
    received: int = 0
    sent: int = 0
    wants_lead: bool = False
    wants_room: bool = False
    every: float | None = None  # seconds between looks for a change that its router has not heard of
    looked: float = 0.0
    reads_again: bool = False
    batch: list[str] = field(default_factory=list)  # the legs with an output in the last report that had events
    told: Payload | None = None
    told_at: float = 0.0
    acknowledged: int = 0  # the dispatches that `told` includes
    events: list[Event] = field(default_factory=list)
    room_changed: bool = False  # so a payload should ride on the next report
    hints: dict[int, bool] = field(default_factory=dict)  # not yet reported: cached, or evicted

    def renew(self, peer: Peer, now: float) -> None:
        self.peer, self.expires = peer, now + LEASE_SECONDS

    def note_hints(self, changes: Iterable[tuple[int, bool]]) -> None:
        for hint, cached in changes:
            if self.hints.pop(hint, None) is None:  # otherwise the two changes cancel out
                self.hints[hint] = cached

    def is_news(self, payload: Payload) -> bool:
        told = self.told
        if told is None or self.hints or self.received != self.acknowledged:
            return True
        steady = self.looked < self.told_at + JITTER_SECONDS or all(
            isclose(speed, told.speeds.get(stage, 0), rel_tol=DRIFT) for stage, speed in payload.speeds.items()
        )
        if isclose(payload.block_num, told.block_num, rel_tol=SEEPAGE):
            payload = structs.replace(payload, block_num=told.block_num, available_resource=told.available_resource)
        return not steady or structs.replace(payload, speeds=told.speeds) != told

    def report(self, payload: Payload | None, lead: bool, *, polled: bool) -> Report:
        events, self.events = self.events, []
        if payload:
            self.told, self.told_at, self.acknowledged = payload, self.looked, self.received
        if payload and self.hints:
            hints, self.hints = self.hints, {}
            added = [hint for hint, cached in hints.items() if cached]
            events.append(CacheChanged(added, [hint for hint, cached in hints.items() if not cached]))
        self.sent += bool(events)
        self.room_changed = False
        again = self._again(events) if events and self.reads_again else []
        volunteers = polled and self.every is not None
        return Report(self.id, self.sent, self.received, [] if again else events, payload, lead, volunteers, again)

    def _again(self, events: list[Event]) -> list[int]:
        """The ids of their tokens, if that is all that they say."""
        outputs = [event for event in events if isinstance(event, Output)]
        before, self.batch = self.batch, [output.leg for output in outputs]
        ids = [token.id for each in outputs if isinstance(token := each.result, Token) and not token.score]
        return ids if self.batch == before and len(set(before)) == len(ids) == len(events) else []
