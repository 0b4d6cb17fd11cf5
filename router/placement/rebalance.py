"""Moves text ranks between prefill and decode as the load asks.

A role's pressure is 1 when its ranks can just keep the targets. Every router keeps the figures, from payloads that
cover all routers' work, but only the one that leads at the pool's lowest-numbered rank acts on them.
"""

import math
from dataclasses import dataclass

from adapter.roles import Role, Stage
from router.placement.text import gap_on
from router.ranks.registry import Pool
from router.ranks.state import Link
from router.settings import DispatchSettings

REVIEW_SECONDS = 0.25
SMOOTHING_SECONDS = 2.0
HIGH = 0.8  # below this pressure, nothing is worth changing
MARGIN = 0.1  # by which a change must lower the higher of the two pressures
SETTLE_SECONDS = 2.0  # after any change
REVERSE_SECONDS = 15.0  # before a change is made the other way


@dataclass
class Balance:
    """Of one pool. The loads are in ranks' worth, so they stay true when a rank changes sides."""

    prefill_ranks: int
    reviewed: float
    changed: float
    last_gain: Role | None = None
    prefill_load: float = 0.0
    decode_load: float = 0.0

    def review(
        self, pool: Pool, queued_tokens: int, settings: DispatchSettings, now: float
    ) -> tuple[Link, Role] | None:
        prefills, decodes = pool.by_role[Role.PREFILL], pool.by_role[Role.DECODE]
        if len(prefills) != self.prefill_ranks:  # whoever made the change
            self.last_gain = Role.PREFILL if len(prefills) > self.prefill_ranks else Role.DECODE
            self.prefill_ranks, self.changed = len(prefills), now
        if now - self.reviewed < REVIEW_SECONDS or not prefills or not decodes:
            return None
        self._measure(prefills, decodes, queued_tokens, settings, now)
        gain = self._choose(len(prefills), len(decodes), settings)
        wait = SETTLE_SECONDS if self.last_gain in (None, gain) else REVERSE_SECONDS
        if gain is None or now - self.changed < wait:
            return None
        if not min(prefills + decodes, key=lambda link: link.payload.rank_id).lead:
            return None
        self.changed = now
        if gain is Role.PREFILL:
            return min(decodes, key=lambda link: link.decoding), gain
        return min(prefills, key=lambda link: link.backlog(Stage.PREFILL)), gain

    def _measure(
        self, prefills: list[Link], decodes: list[Link], queued_tokens: int, settings: DispatchSettings, now: float
    ) -> None:
        links = prefills + decodes
        speed = sum(link.payload.speeds[Stage.PREFILL] for link in links) / len(links)
        busy = sum(link.backlog(Stage.PREFILL) > 0 for link in prefills)
        waiting = sum(link.backlog(Stage.PREFILL) for link in links)
        # The router's queue is behind whichever role has no room.
        jammed = bool(queued_tokens) and not any(link.fits(1) for link in decodes)
        waiting += 0 if jammed else queued_tokens
        prefill = busy + waiting / speed / settings.first_token_target
        decode = sum(_fullness(link, settings) for link in links) + jammed * len(decodes) / 2
        weight = 1 - math.exp((self.reviewed - now) / SMOOTHING_SECONDS)
        self.prefill_load += weight * (prefill - self.prefill_load)
        self.decode_load += weight * (decode - self.decode_load)
        self.reviewed = now

    def _choose(self, prefills: int, decodes: int, settings: DispatchSettings) -> Role | None:
        def pressure(moved: int) -> float:
            return max(self.prefill_load / (prefills + moved), self.decode_load / (decodes - moved))

        if pressure(0) < HIGH:
            return None
        if decodes > settings.min_decode and pressure(1) < pressure(0) - MARGIN:
            return Role.PREFILL
        if prefills > settings.min_prefill and pressure(-1) < pressure(0) - MARGIN:
            return Role.DECODE
        return None


def _fullness(link: Link, settings: DispatchSettings) -> float:
    """How much of a decode rank its decoding takes: by slots, by cache, or by the time that the gap target leaves."""
    payload = link.payload
    if not (decoding := payload.decoding_request_num):
        return 0.0
    per_token = 1 / payload.speeds[Stage.PREFILL]
    spare = max(settings.gap_target - gap_on(link) + link.decoding * per_token, per_token)
    slots = payload.available_batch + payload.running_request_num
    return max(decoding / slots, 1 - payload.available_resource, decoding * per_token / spare)
