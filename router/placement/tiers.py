"""What each rank would restore of a prompt from its tiers, and at what cost."""

from typing import NamedTuple

from adapter.roles import Stage
from router.placement.text_costs import kv_bytes
from router.ranks.state import RankState
from router.ranks.tier_index import Stored


class Restore(NamedTuple):
    tokens: int  # that the rank has cached afterwards
    cost: float = 0.0  # in predicted seconds, to this request and to later restores


class TierPlacement:
    """For one request and one pool."""

    def __init__(self, stored: list[Stored], limit: int) -> None:
        """At most `limit` of the prompt's tokens can come from a cache."""
        self.holders = list(dict.fromkeys(each.rank for each in stored))
        # By the tier's id: what one rank has in a shared folder, all have.
        self._tokens = {each.tier.id: min(each.tokens, limit) for each in stored}

    def restore(self, rank: RankState, cached: int) -> Restore:
        """As the rank will decide: by the time that it saves."""
        best, most_saved = Restore(cached), 0.0
        for tier in rank.payload.tiers:
            if tier.readable and (tokens := self._tokens.get(tier.id, 0)) > cached:
                size = kv_bytes(tokens - cached, rank)
                if (saved := (tokens - cached) / rank.payload.speeds[Stage.PREFILL] - tier.seconds(size)) > most_saved:
                    best, most_saved = Restore(tokens, tier.seconds(size) + tier.copy_seconds(size)), saved
        return best
