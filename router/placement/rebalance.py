"""Moves text ranks between prefill and decode as the load asks.

A role's pressure is 1 when its ranks can just keep the targets. Every router works it out, from payloads that
cover all routers' work. Only one acts on it: the router that the pool's lowest-numbered rank names as its lead.
"""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from adapter.roles import Role, Stage
from router.placement.text_costs import token_gap
from router.ranks.pool import Pool, PoolKey
from router.ranks.state import RankState
from router.settings import DispatchSettings

log = logging.getLogger("baton.router")

REVIEW_SECONDS = 0.25
SMOOTHING_SECONDS = 2.0
HIGH = 0.8  # below this pressure, nothing is worth changing
MARGIN = 0.1  # by which a change must lower the higher of the two pressures
SETTLE_SECONDS = 2.0  # after any change
REVERSE_SECONDS = 15.0  # before a change is made the other way


class Rebalancer:
    def __init__(self, settings: DispatchSettings) -> None:
        self._settings = settings
        self._balances: dict[tuple[str, PoolKey], Balance] = {}

    def changes(
        self, pools: Mapping[str, list[Pool]], queued_tokens: Callable[[str], int], now: float
    ) -> list[tuple[RankState, Role]]:
        """The roles that ranks should now take. `pools` and the prompt tokens in the router's queue are by model."""
        before, self._balances, changes = self._balances, {}, []
        for name, of_model in pools.items():
            queued = queued_tokens(name)
            for pool in of_model:
                balance = before.get((name, pool.key)) or Balance(len(pool.by_role[Role.PREFILL]), now, now)
                self._balances[name, pool.key] = balance
                if change := balance.review(pool, queued, self._settings, now):
                    rank, role = change
                    log.info("the load asks for another %s rank: changing %s", role, rank.payload.rank_id)
                    changes.append(change)
        return changes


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
    ) -> tuple[RankState, Role] | None:
        prefills, decodes = pool.by_role[Role.PREFILL], pool.by_role[Role.DECODE]
        if len(prefills) != self.prefill_ranks:  # this router, another or an operator has changed a role
            self.last_gain = Role.PREFILL if len(prefills) > self.prefill_ranks else Role.DECODE
            self.prefill_ranks, self.changed = len(prefills), now
        if now - self.reviewed < REVIEW_SECONDS or not prefills or not decodes:
            return None
        self._measure(prefills, decodes, queued_tokens, settings, now)
        gain = self._choose(len(prefills), len(decodes), settings)
        wait = SETTLE_SECONDS if self.last_gain in (None, gain) else REVERSE_SECONDS
        if gain is None or now - self.changed < wait:
            return None
        if not min(prefills + decodes, key=lambda rank: rank.payload.rank_id).lead:
            return None
        self.changed = now
        if gain is Role.PREFILL:
            return min(decodes, key=lambda rank: rank.decoding), gain
        return min(prefills, key=lambda rank: rank.backlog(Stage.PREFILL)), gain

    def _measure(
        self,
        prefills: list[RankState],
        decodes: list[RankState],
        queued_tokens: int,
        settings: DispatchSettings,
        now: float,
    ) -> None:
        ranks = prefills + decodes
        speed = sum(rank.payload.speeds[Stage.PREFILL] for rank in ranks) / len(ranks)
        busy = sum(rank.backlog(Stage.PREFILL) > 0 for rank in prefills)
        waiting = sum(rank.backlog(Stage.PREFILL) for rank in ranks)
        # The router's queue counts towards whichever role has no room.
        decode_is_full = bool(queued_tokens) and not any(rank.fits(1) for rank in decodes)
        waiting += 0 if decode_is_full else queued_tokens
        prefill = busy + waiting / speed / settings.first_token_target
        decode = sum(_fullness(rank, settings) for rank in ranks) + decode_is_full * len(decodes) / 2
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


def _fullness(rank: RankState, settings: DispatchSettings) -> float:
    """How much of a decode rank its decoding takes: by slots, by cache, or by the time that the gap target leaves."""
    payload = rank.payload
    if not (decoding := payload.decoding_request_num):
        return 0.0
    per_token = 1 / payload.speeds[Stage.PREFILL]
    spare = max(settings.gap_target - token_gap(rank) + rank.decoding * per_token, per_token)
    slots = payload.available_batch + payload.running_request_num
    return max(decoding / slots, 1 - payload.available_resource, decoding * per_token / spare)
