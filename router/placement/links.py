"""How fast each pair of text ranks hands off, and which pairs to probe.

A receiver measures its own links, by probes and by real handoffs, and reports their speeds in its payload.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from adapter.card import TextCard
from adapter.messages import Probe
from adapter.roles import Role
from router.ranks.pool import Pool
from router.ranks.registry import RankRegistry
from router.ranks.state import RankState

# Bytes per second that are assumed of a rank which has measured nothing, as an older version never does.
SAME_HOST_SPEED, NETWORK_SPEED, ENCRYPTED_SPEED = 2e9, 1e9, 0.3e9
PROBED_SENDERS = 2  # in a round, a rank probes this many senders on its own host, and as many on others
ROUND_SECONDS = 15.0  # between rounds, while there are requests
RANKS_PER_SECOND, BURST = 50, 16  # a large fleet's round is spread out


def same_host(one: RankState, other: RankState) -> bool:
    return one.payload.host == other.payload.host


class Links:
    """A round of probes begins when ranks come or go. Later rounds correct a pair that looks too slow to be used."""

    def __init__(self, registry: RankRegistry, find_rank: Callable[[str], RankState | None]) -> None:
        self.ranks_changed = self.in_use = False  # since the last round began
        self._registry, self._find_rank = registry, find_rank
        self._due: deque[RankState] = deque()  # the receivers that this round has not reached yet
        self._round, self._round_began = 0, 0.0
        self._allowance, self._allowed_at = float(BURST), 0.0

    def speed(self, sender: RankState, receiver: RankState) -> float:
        """Bytes per second. A pair that was never measured is like the receiver's latest, on its host or off it."""
        measured = receiver.payload.pull_speeds
        if speed := measured.get(sender.payload.rank_id):
            return speed
        near = same_host(sender, receiver)
        for rank_id in reversed(measured):
            if (other := self._find_rank(rank_id)) and same_host(other, receiver) == near:
                return measured[rank_id]
        return SAME_HOST_SPEED if near else ENCRYPTED_SPEED if sender.payload.handoff_encrypted else NETWORK_SPEED

    def probes(self, now: float) -> Iterator[tuple[RankState, Probe]]:
        """The orders that are due, each with the receiver that is to get it."""
        if not self._due and (self.ranks_changed or (self.in_use and now >= self._round_began + ROUND_SECONDS)):
            self._begin_round(now)
        self._allowance = min(self._allowance + RANKS_PER_SECOND * (now - self._allowed_at), BURST)
        self._allowed_at = now
        while self._due and self._allowance >= 1:
            self._allowance -= 1
            receiver = self._due.popleft()
            if pool := self._registry.pool_of(receiver):
                yield from ((receiver, Probe(sender.source(""))) for sender in self._senders(receiver, pool))

    def _begin_round(self, now: float) -> None:
        self.ranks_changed = self.in_use = False
        self._round, self._round_began = self._round + 1, now
        pools = (pool for pools in self._registry.pools.values() for pool in pools if isinstance(pool.card, TextCard))
        ranks = (rank for pool in pools for rank in pool.ranks if rank.payload.probes)
        self._due.extend(sorted(ranks, key=lambda rank: bool(rank.payload.pull_speeds)))  # newcomers first

    def _senders(self, receiver: RankState, pool: Pool) -> Iterator[RankState]:
        """A decode rank mostly pulls from prefill ranks. Any other pulls cached prefixes, from any rank."""
        prefills = pool.by_role[Role.PREFILL] if receiver.payload.splitwise_role is Role.DECODE else []
        ranks = prefills or pool.ranks
        start = (self._round * PROBED_SENDERS + len(self._due)) % len(ranks)  # so that probes spread over the senders
        others = [rank for rank in ranks[start:] + ranks[:start] if rank.payload.probes and rank is not receiver]
        for near in (True, False):
            yield from islice((rank for rank in others if same_host(rank, receiver) == near), PROBED_SENDERS)
