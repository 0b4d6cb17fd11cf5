"""What a placement gives, and what the text and image placements share."""

import random
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from adapter.roles import Stage
from adapter.vision import PromptPicture
from router.placement.links import Links
from router.ranks.state import RankState, Reservation
from router.settings import DispatchSettings

# A small pool is compared whole. In a large one, the best of a random sample is nearly as good as the best of all.
MAX_COMPARED, SAMPLE_SIZE = 16, 4
BACKOFF_SECONDS = (2.0, 60.0)  # after a pair's first failed handoff, and at most
BACKOFF_COST = 1e6  # seconds added to the cost of such a pair, so that it is used only if there is no other
SPLIT_SMOOTHING = 1 / 16  # the latest request's weight in the share of requests that were split
PAGE_IN_SECONDS, PAGE_IN_FACTOR = 0.05, 1.25


def with_paging(cost: float) -> float:
    """A rank that lacks the request's adapter must page it in, may evict another, and has one more to run."""
    return PAGE_IN_SECONDS + PAGE_IN_FACTOR * cost


class Hop(Struct):
    """One rank of a route."""

    rank: RankState
    stages: tuple[Stage, ...]
    reservation: Reservation
    cached: int = 0  # this and the next two go into the `Submit`
    max_backlog: int | None = None
    max_step_seconds: float | None = None
    hints: list[int] = []  # the prefixes that the task will cache
    pictures: list[PromptPicture] = []  # those that a vision model's encode task hands on


class Route(Struct):
    cost: float  # in predicted seconds
    hops: list[Hop]


class Placer:
    """What lasts from one placement to the next: the links, the pairs whose handoff failed, and recent splits."""

    def __init__(self, settings: DispatchSettings, links: Links, rng: random.Random) -> None:
        self.settings, self.links = settings, links
        self.now = 0.0
        self._rng = random.Random(rng.random())  # `rng` may be the system's, which is slow
        self._split_shares: dict[str, float] = {}  # by model
        self._turns: dict[tuple[str, Stage], int] = {}
        self._backoffs: dict[tuple[RankState, RankState], tuple[float, float]] = {}  # until when, and for how long

    def candidates(
        self, ranks: Sequence[RankState], fits: Callable[[RankState], bool], first: Iterable[RankState] = ()
    ) -> list[RankState]:
        """The ranks with room that are worth comparing. A sample always includes those in `first`."""
        if len(ranks) > MAX_COMPARED and self.settings.policy == "predicted":
            some = dict.fromkeys((*first, *self._rng.choices(ranks, k=SAMPLE_SIZE)))
            if found := list(filter(fits, some)):
                return found
        found = list(filter(fits, ranks))
        return found[:MAX_COMPARED] if self.settings.policy == "predicted" else found

    def baseline(self, ranks: Sequence[RankState], stage: Stage) -> RankState:
        """The choice of the round-robin or the least-loaded policy."""
        if self.settings.policy == "least-loaded":
            return min(ranks, key=lambda rank: rank.decoding if stage is Stage.DECODE else rank.backlog(stage))
        key = ranks[0].payload.model, stage
        self._turns[key] = self._turns.get(key, -1) + 1
        return ranks[self._turns[key] % len(ranks)]

    def split_share(self, model: str) -> float:
        """Of the latest requests. Until there are some, the ranks' roles are taken to mean that all will be split."""
        return self._split_shares.get(model, 1.0)

    def took(self, model: str, route: Route) -> None:
        share, split = self.split_share(model), sum(bool(hop.stages and not hop.pictures) for hop in route.hops) > 1
        self._split_shares[model] = share + SPLIT_SMOOTHING * (split - share)
        self.links.in_use = True

    def back_off(self, sender: RankState, receiver: RankState) -> None:
        until, seconds = self._backoffs.get((sender, receiver), (0.0, 0.0))
        if until <= self.now:  # one fault fails every handoff that was under way
            seconds = min(max(2 * seconds, BACKOFF_SECONDS[0]), BACKOFF_SECONDS[1])
            self._backoffs[sender, receiver] = self.now + seconds, seconds

    def end_backoff(self, sender: RankState, receiver: RankState) -> None:
        self._backoffs.pop((sender, receiver), None)

    def forget(self, rank: RankState) -> None:
        self._backoffs = {pair: backoff for pair, backoff in self._backoffs.items() if rank not in pair}

    def forget_model(self, model: str) -> None:
        self._split_shares.pop(model, None)
        for stage in Stage:
            self._turns.pop((model, stage), None)

    def penalty(self, sender: RankState, receiver: RankState) -> float:
        backoff = self._backoffs.get((sender, receiver))
        return BACKOFF_COST if backoff and backoff[0] > self.now else 0.0
