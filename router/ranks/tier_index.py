"""Which prefixes the ranks have in their tiers."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from adapter.tiers import TierHints, TierReport
from router.ranks.pool import PoolKey, pool_key
from router.ranks.state import RankState

COMPARED = 4  # of the ranks that have a prefix in one kind of tier


class Stored(NamedTuple):
    rank: RankState
    tier: TierReport
    tokens: int


class TierIndex:
    def __init__(self) -> None:
        self._holders: dict[str, dict[int, dict[RankState, None]]] = {}  # by the tier's name, and then by hint
        self._hints: dict[RankState, dict[str, set[int]]] = {}

    def report(self, rank: RankState, tier: str, change: TierHints) -> None:
        holders, own = self._holders.setdefault(tier, {}), self._hints.setdefault(rank, {}).setdefault(tier, set())
        own.update(change.added)
        for name in change.added:
            holders.setdefault(name, {})[rank] = None
        for name in own.intersection(change.removed):
            own.remove(name)
            del holders[name][rank]
            if not holders[name]:
                del holders[name]

    def forget(self, rank: RankState) -> None:
        for tier, hints in self._hints.get(rank, {}).items():
            self.report(rank, tier, TierHints([], list(hints)))
        self._hints.pop(rank, None)

    def find(self, hints: Sequence[int], pool: PoolKey) -> list[Stored]:
        """For each kind of tier, a few of the pool's ranks that have the longest prefix of this prompt there.

        A tier may hold only the part of a text that its rank has evicted, so the search begins at the end.
        """
        found = []
        for name, holders in self._holders.items():
            for count in (count for count in range(len(hints), 0, -1) if hints[count - 1] in holders):
                usable = (
                    Stored(rank, tier, count * rank.payload.hint_stride)
                    for rank in holders[hints[count - 1]]
                    if pool_key(rank.payload) == pool
                    for tier in rank.payload.tiers
                    if tier.name == name and tier.readable
                )
                if some := list(islice(usable, COMPARED)):
                    found += some
                    break
        return found
