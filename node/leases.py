"""The terms on which a rank works for each router."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from adapter.messages import CacheChanged, Event, Peer, Report
from adapter.payload import Payload

LEASE_SECONDS = 10.0


@dataclass(eq=False, slots=True)
class Lease:
    id: str
    peer: Peer
    expires: float
    received: int = 0
    sent: int = 0
    wants_lead: bool = False
    wants_room: bool = False
    events: list[Event] = field(default_factory=list)
    room_changed: bool = False  # so a payload should ride on the next report
    hints: dict[int, bool] = field(default_factory=dict)  # not yet reported: cached, or evicted

    def renew(self, peer: Peer, now: float) -> None:
        self.peer, self.expires = peer, now + LEASE_SECONDS

    def note_hints(self, changes: Iterable[tuple[int, bool]]) -> None:
        for hint, cached in changes:
            if self.hints.pop(hint, None) is None:  # otherwise the two changes cancel out
                self.hints[hint] = cached

    def report(self, payload: Payload | None, lead: bool) -> Report:
        events, self.events = self.events, []
        if payload and self.hints:
            hints, self.hints = self.hints, {}
            added = [hint for hint, cached in hints.items() if cached]
            events.append(CacheChanged(added, [hint for hint, cached in hints.items() if not cached]))
        self.sent += bool(events)
        self.room_changed = False
        return Report(self.id, self.sent, self.received, events, payload, lead)
