"""The terms on which a rank works for each router."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isclose

from msgspec import structs

from adapter.messages import CacheChanged, Event, Peer, Report
from adapter.payload import Payload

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
        volunteers = polled and self.every is not None
        return Report(self.id, self.sent, self.received, events, payload, lead, volunteers)
