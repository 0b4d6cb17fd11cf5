"""Places a text request by predicted time, and splits it only when that pays."""

from operator import itemgetter

from adapter.roles import TEXT_STAGES, Role, Stage
from adapter.work import TextWork
from router.placement.route import BACKOFF_COST, Hop, Placer, Route
from router.ranks.prefix_index import PrefixIndex, cached_tokens, held_tokens
from router.ranks.registry import Pool, capacity, pool_key
from router.ranks.state import RankState, Reservation

PREFILL, DECODE = TEXT_STAGES
OWN_WEIGHT = 3  # of a request's uncached work, which delays later requests too
EXPECTED_OUTPUT = 128  # tokens, unless it asks for fewer
SHORT_PROMPT = 100  # uncached tokens
MIN_PULLED_PREFIX = 512  # tokens that are worth fetching from a peer's cache
HANDOFF_SECONDS = 0.003  # the round trips
PACE = 0.8  # of the gap target, which leaves room for a step that runs longer than predicted
QUICKER = 0.9  # a decode rank takes a long prompt only if that cuts the wait to this share
LEAST_SHARE = 0.05
SURPRISE_SECONDS = 0.05  # of other routers' work, past which a choice is worth making again


def gap_on(rank: RankState) -> float:
    """The time between tokens there, with one more request."""
    speeds = rank.payload.speeds
    return 1 / speeds[DECODE] + (rank.decoding + 1) / speeds[PREFILL]


class TextPlacement:
    """Weighs the routes of one request through one pool."""

    def __init__(self, placer: Placer, index: PrefixIndex, pool: Pool, work: TextWork, hints: list[int]) -> None:
        self._placer, self._settings = placer, placer.settings
        self._pool, self._work = pool, work
        self._hints = hints if work.prompt_logprobs is None else []  # scoring a prompt takes computing it
        self._choosy = placer.settings.policy == "predicted" and len(pool) > 1
        self._given = len(work.prompt) + len(work.output)
        self._total = len(work.prompt) + work.max_tokens
        self._expected = min(self._total - self._given, EXPECTED_OUTPUT)
        self._holders = [
            rank for rank in index.holders(self._hints) if rank.ready and pool_key(rank.payload) == pool.key
        ]
        self._known: dict[RankState, int] = {}
        self._peer_prefix, self._peer = 0, None
        for rank in self._holders if self._given > MIN_PULLED_PREFIX else ():
            prefix = min(cached_tokens(rank, self._hints, soon=False), self._given - 1)
            if prefix > self._peer_prefix and rank.fits(self._new_blocks(rank, prefix)):
                self._peer_prefix, self._peer = prefix, rank

    def best(self) -> Route | None:
        if self._settings.policy != "predicted":
            return self._baseline()
        if DECODE not in self._work.stages:
            return self._on_one(self._candidates(PREFILL, False), (PREFILL,))
        routes = self._on_one(self._whole_candidates(), TEXT_STAGES), self._split()
        best = min(filter(None, routes), key=lambda route: route.cost, default=None)
        if self._settings.split == "auto" and (detour := self._detour(best)):
            return detour
        return best

    # Who has room.

    def _blocks(self, rank: RankState, decodes: bool) -> int:
        reserve = rank.payload.dec_token_num if decodes else 0
        return self._new_blocks(rank, min(self._given + reserve, self._total))

    def _new_blocks(self, rank: RankState, tokens: int) -> int:
        """The free blocks that this many of the request's tokens take. A prefix that other tasks hold takes none."""
        shared = min(held_tokens(rank, self._hints), self._given - 1, tokens)  # the last token is always computed
        return rank.payload.blocks_for(tokens) - shared // rank.payload.block_size

    def _fits(self, rank: RankState, decodes: bool) -> bool:
        return rank.fits(self._blocks(rank, decodes)) and (not decodes or self._total <= capacity(rank))

    def _among(self, ranks: list[RankState], decodes: bool) -> list[RankState]:
        if not ranks:
            return []
        roles = ranks[0].payload.splitwise_role, ranks[-1].payload.splitwise_role  # they are sorted by role
        holders = [rank for rank in self._holders if rank.payload.splitwise_role in roles]
        return self._placer.candidates(ranks, lambda rank: self._fits(rank, decodes), holders)

    def _candidates(self, stage: Stage, decodes: bool) -> list[RankState]:
        return self._among(self._pool.by_stage[stage], decodes)

    def _whole_candidates(self) -> list[RankState]:
        """Mixed ranks, or those that stand in for a role with no rank left."""
        roles = self._pool.by_role
        if roles[Role.MIXED] or (roles[Role.PREFILL] and roles[Role.DECODE]):
            return self._among(roles[Role.MIXED], True)
        return self._candidates(DECODE, True)

    # What each choice costs.

    def _cached(self, rank: RankState) -> int:
        if rank not in self._known:
            self._known[rank] = min(cached_tokens(rank, self._hints, soon=True), self._given - 1)
        return self._known[rank]

    def _speed(self, rank: RankState) -> float:
        """Beside requests that decode, prefill gets only the part of each step that the gap target leaves over."""
        paced = rank.decoding and rank.payload.splitwise_role is not Role.MIXED
        share = max(1 - gap_on(rank) / (PACE * self._settings.gap_target), LEAST_SHARE) if paced else 1.0
        return rank.payload.speeds[PREFILL] * share

    def _handoff(self, tokens: int, rank: RankState) -> float:
        return HANDOFF_SECONDS + rank.payload.blocks_for(tokens) * rank.payload.block_bytes / self._placer.handoff_speed

    def _hop(self, rank: RankState, stages: tuple[Stage, ...], cached: int = 0) -> Hop:
        decodes = DECODE in stages
        work = {PREFILL: self._given - cached} if PREFILL in stages else {}
        hop = Hop(rank, stages, Reservation(1, self._blocks(rank, decodes), decodes, work), cached)
        hop.hints = self._hints if PREFILL in stages else []  # a later prompt there would wait for no pull
        if rank.payload.splitwise_role is not Role.MIXED and PREFILL in stages:
            hop.max_step_seconds = PACE * self._settings.gap_target
        if PREFILL in stages and self._choosy:
            hop.max_backlog = rank.backlog(PREFILL) + int(SURPRISE_SECONDS * rank.payload.speeds[PREFILL])
        return hop

    def _quote(self, rank: RankState) -> tuple[float, bool]:
        """What prefill costs there, and whether that is with a loan."""
        speed, cached = self._speed(rank), self._cached(rank)
        wait = rank.backlog(PREFILL) / speed
        alone = wait + OWN_WEIGHT * (self._given - cached) / speed
        if self._peer is None or self._peer_prefix - cached < MIN_PULLED_PREFIX:
            return alone, False
        own = (self._given - self._peer_prefix) / speed + self._handoff(self._peer_prefix - cached, rank)
        return min((alone, False), (wait + OWN_WEIGHT * own + self._placer.penalty(self._peer, rank), True))

    def _prefill(self, rank: RankState, stages: tuple[Stage, ...], pulls_prefix: bool) -> list[Hop]:
        if not pulls_prefix or self._peer is None:
            return [self._hop(rank, stages, self._cached(rank))]
        source = Hop(self._peer, (), Reservation(1, self._new_blocks(self._peer, self._peer_prefix)))
        return [source, self._hop(rank, stages, self._peer_prefix)]

    def _on_one(self, ranks: list[RankState], stages: tuple[Stage, ...]) -> Route | None:
        quotes = []
        for rank in ranks:
            cost, pulls_prefix = self._quote(rank)
            quotes.append((cost + (self._expected * gap_on(rank) if DECODE in stages else 0), pulls_prefix, rank))
        if not quotes:
            return None
        cost, pulls_prefix, rank = min(quotes, key=itemgetter(0))
        return Route(cost, self._prefill(rank, stages, pulls_prefix))

    def _split(self) -> Route | None:
        roles = self._pool.by_role
        senders, receivers = roles[Role.PREFILL] or roles[Role.MIXED], roles[Role.DECODE] or roles[Role.MIXED]
        if senders is receivers or not (fitting := self._among(receivers, True)):
            return None
        quotes = sorted(((*self._quote(rank), rank) for rank in self._among(senders, False)), key=itemgetter(0))
        costs = {
            rank: self._expected * gap_on(rank) + self._handoff(self._given - self._cached(rank), rank)
            for rank in fitting
        }
        pairs = []
        for cost, pulls_prefix, sender in quotes:
            totals = {rank: cost + costs[rank] + self._placer.penalty(sender, rank) for rank in fitting}
            receiver = min(fitting, key=totals.__getitem__)
            pairs.append((totals[receiver], pulls_prefix, sender, receiver))
            if totals[receiver] < BACKOFF_COST:
                break  # other senders matter only if this one has no sound pair
        if not pairs:
            return None
        cost, pulls_prefix, sender, receiver = min(pairs, key=itemgetter(0))
        if cost >= BACKOFF_COST and self._sound(sender, receivers):
            return None  # it is better to wait for room there
        return Route(cost, [*self._prefill(sender, (PREFILL,), pulls_prefix), self._hop(receiver, (DECODE,))])

    def _sound(self, sender: RankState, receivers: list[RankState]) -> list[RankState]:
        """Those that could hold the request, and whose last handoff from this sender did not fail."""
        return [rank for rank in receivers if self._total <= capacity(rank) and not self._placer.penalty(sender, rank)]

    # Leaving the roles.

    def _detour(self, best: Route | None) -> Route | None:
        """A route on which one rank does the other role's work as well, if the targets allow it."""
        roles, settings = self._pool.by_role, self._settings
        if not (roles[Role.PREFILL] and roles[Role.DECODE]):
            return None
        to_beat, cached, vacant = settings.first_token_target, 0, False
        if best:
            hop = next(hop for hop in best.hops if PREFILL in hop.stages)
            to_beat, cached = QUICKER * self._first_token(hop.rank, hop.cached), hop.cached
            vacant = not (hop.rank.backlog(PREFILL) or hop.rank.decoding)
        if best and len(best.hops) > 1 and self._placer.penalty(best.hops[-2].rank, best.hops[-1].rank):
            to_beat, vacant = float("inf"), False
        allowed = []
        for rank in self._among(roles[Role.DECODE], True):
            if rank.decoding and gap_on(rank) >= PACE * settings.gap_target:
                continue
            seconds = self._first_token(rank, self._cached(rank))
            repeated = (OWN_WEIGHT - 1) * max(cached - self._cached(rank), 0) / self._speed(rank)
            short = self._given - self._cached(rank) <= SHORT_PROMPT and not rank.backlog(PREFILL)
            # A rank that was once measured as slow must not stand idle while streams pay for it.
            needless = vacant and rank.decoding and self._cached(rank) <= cached
            if (seconds + repeated < to_beat and not needless) or (short and seconds <= settings.first_token_target):
                allowed.append((seconds + self._expected * gap_on(rank), rank))
        if allowed:
            cost, rank = min(allowed, key=itemgetter(0))
            return Route(cost, [self._hop(rank, TEXT_STAGES, self._cached(rank))])
        if best is None or gap_on(best.hops[-1].rank) > settings.gap_target:
            idle = [rank for rank in self._among(roles[Role.PREFILL], True) if not rank.backlog(PREFILL)]
            return self._on_one([rank for rank in idle if gap_on(rank) <= settings.gap_target], TEXT_STAGES)
        return None

    def _first_token(self, rank: RankState, cached: int) -> float:
        return (rank.backlog(PREFILL) + self._given - cached) / self._speed(rank)

    def _baseline(self) -> Route | None:
        stages = self._work.stages
        fitting = [self._candidates(stage, stage is DECODE) for stage in stages]
        if not all(fitting):
            return None
        first = self._placer.baseline(fitting[0], PREFILL)
        if first in fitting[-1]:
            return Route(0.0, [self._hop(first, stages)])
        receivers = self._sound(first, fitting[-1]) if self._sound(first, self._pool.by_stage[DECODE]) else fitting[-1]
        if not receivers:
            return None
        last = self._placer.baseline(receivers, DECODE)
        return Route(0.0, [self._hop(first, (PREFILL,)), self._hop(last, (DECODE,))])
