"""A lease: the session between a rank and one router. If the router stops renewing it, its tasks are aborted."""

from dataclasses import dataclass, field
from math import isclose

from msgspec import structs

from adapter.hashes import HintState
from adapter.lora import Turn
from adapter.messages import CacheChanged, Event, Peer, Report
from adapter.payload import Payload
from adapter.tiers import TierHints

LEASE_SECONDS = 10.0
# Speeds, free blocks and the load move a little in every step. Smaller changes than these shares are not worth a push.
SPEED_TOLERANCE = 0.1
BLOCK_TOLERANCE = 0.02
LOAD_TOLERANCE = 0.05
SPEED_PUSH_SECONDS = 0.5  # a change of speed alone is pushed at most this often


@dataclass(eq=False, slots=True)
class Lease:
    id: str
    peer: Peer
    expires: float
    received: int = 0  # dispatches from the router
    sent: int = 0  # reports with events

    # What the router asked for in its latest `Claim`.
    wants_lead: bool = False
    wants_room: bool = False
    push_interval: float | None = None
    catalog_version: int | None = None  # of the LoRA catalog that it has; None if it reads none
    lora_turn: Turn | None = None

    # What the next report will carry.
    events: list[Event] = field(default_factory=list)
    hints: dict[int, HintState] = field(default_factory=dict)  # those that have changed
    tier_hints: dict[str, dict[int, bool]] = field(default_factory=dict)  # by tier: whether each is there now
    payload_due: bool = False

    # The last payload that the router got.
    last_payload: Payload | None = None
    last_payload_at: float = 0.0
    acknowledged: int = 0  # the dispatches that it includes
    checked_at: float = 0.0  # when it was last compared with the current one

    def renew(self, peer: Peer, now: float) -> None:
        self.peer, self.expires = peer, now + LEASE_SECONDS

    def is_outdated(self, payload: Payload) -> bool:
        """Whether the router's last payload is far enough from this one to push it."""
        last = self.last_payload
        if last is None or self.hints or self.tier_hints or self.received != self.acknowledged:
            return True
        same_speeds = self.checked_at < self.last_payload_at + SPEED_PUSH_SECONDS or all(
            isclose(speed, last.speeds.get(stage, 0), rel_tol=SPEED_TOLERANCE)
            for stage, speed in payload.speeds.items()
        )
        if isclose(payload.free_pages, last.free_pages, rel_tol=BLOCK_TOLERANCE):
            payload = structs.replace(
                payload, block_num=last.block_num, page_num=last.page_num, available_resource=last.available_resource
            )
        if isclose(payload.prefill_load, last.prefill_load, abs_tol=LOAD_TOLERANCE):
            payload = structs.replace(payload, prefill_load=last.prefill_load)
        return not same_speeds or structs.replace(payload, speeds=last.speeds) != last

    def report(self, payload: Payload | None, lead: bool, *, polled: bool) -> Report:
        """Takes all that is pending. Hints go only with a payload, so that the router sees the two agree."""
        events, self.events = self.events, []
        if payload:
            self.last_payload, self.last_payload_at, self.acknowledged = payload, self.checked_at, self.received
        if payload and (self.hints or self.tier_hints):
            events.append(_cache_changed(self.hints, self.tier_hints))
            self.hints, self.tier_hints = {}, {}
        self.sent += bool(events)
        self.payload_due = False
        pushes = polled and self.push_interval is not None
        return Report(self.id, self.sent, self.received, events, payload, lead, pushes)


def _cache_changed(hints: dict[int, HintState], tier_hints: dict[str, dict[int, bool]]) -> CacheChanged:
    by_state: dict[HintState, list[int]] = {state: [] for state in HintState}
    for hint, state in hints.items():
        by_state[state].append(hint)
    held = by_state[HintState.HELD]
    tiers = {
        tier: TierHints([hint for hint in there if there[hint]], [hint for hint in there if not there[hint]])
        for tier, there in tier_hints.items()
    }
    return CacheChanged(held + by_state[HintState.EVICTABLE], by_state[HintState.EVICTED], held, tiers)
