"""Which rank has, or is about to have, which prefixes."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile

from adapter.hashes import PrefixHashes, hint
from adapter.messages import CacheChanged
from adapter.vision import PromptPicture
from router.ranks.state import RankState
from router.ranks.tier_index import TierIndex

HOLDERS = 4  # placement compares this many of the ranks that have a prefix cached


def hints_of(tokens: Sequence[int], salt: str, stride: int, pictures: Sequence[PromptPicture] = ()) -> list[int]:
    return [hint(digest) for digest in PrefixHashes(salt, stride, pictures).extend(tokens)]


class PrefixIndex:
    def __init__(self) -> None:
        self._holders: dict[int, dict[RankState, None]] = {}
        self.tiers = TierIndex()

    def report(self, rank: RankState, change: CacheChanged) -> None:
        rank.hints.update(change.added)
        rank.hints.difference_update(change.evicted)
        rank.held_hints.difference_update(change.added, change.evicted)
        rank.held_hints.update(change.held)
        self._add(rank, change.added)
        self._remove(rank, change.evicted)
        for tier, hints in change.tiers.items():
            self.tiers.report(rank, tier, hints)

    def expect(self, rank: RankState, hints: Sequence[int]) -> None:
        rank.expected.update(hints)
        self._add(rank, hints)

    def unexpect(self, rank: RankState, hints: Sequence[int]) -> None:
        for name in hints:
            if (count := rank.expected.pop(name)) > 1:
                rank.expected[name] = count - 1
        self._remove(rank, hints)

    def forget(self, rank: RankState) -> None:
        self.report(rank, CacheChanged(added=[], evicted=list(rank.hints)))
        self.tiers.forget(rank)

    def _add(self, rank: RankState, hints: Iterable[int]) -> None:
        for name in hints:
            self._holders.setdefault(name, {})[rank] = None

    def _remove(self, rank: RankState, hints: Iterable[int]) -> None:
        for name in hints:
            if name not in rank.hints and name not in rank.expected and (holders := self._holders.get(name)):
                holders.pop(rank, None)
                if not holders:
                    del self._holders[name]

    def holders(self, hints: Sequence[int]) -> list[RankState]:
        """A few ranks that hold the most of this prompt."""
        found: dict[RankState, None] = {}
        for name in reversed(hints[: bisect_left(hints, True, key=lambda name: name not in self._holders)]):
            found.update(dict.fromkeys(islice(self._holders.get(name, ()), HOLDERS)))
            if len(found) >= HOLDERS:
                break
        return list(found)


def cached_tokens(rank: RankState, hints: Sequence[int], *, soon: bool) -> int:
    """With `soon`, what the rank is about to compute counts too."""
    cached, expected = rank.hints, rank.expected if soon else ()
    if not hints or (hints[0] not in cached and hints[0] not in expected):
        return 0
    # A rank evicts tails first, so whatever it has cached of a prompt is a prefix.
    count = bisect_left(hints, True, key=lambda name: name not in cached and name not in expected)
    return count * rank.payload.hint_stride


def held_tokens(rank: RankState, hints: Sequence[int]) -> int:
    """The length of the prefix whose blocks the rank's running tasks hold."""
    return len(list(takewhile(rank.held_hints.__contains__, hints))) * rank.payload.hint_stride
