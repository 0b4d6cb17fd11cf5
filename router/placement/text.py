"""Places a text request by predicted time, and splits it only when that pays."""

from operator import itemgetter

from adapter.roles import TEXT_STAGES, Role, Stage
from adapter.work import TextWork
from router.placement.route import BACKOFF_COST, Hop, Placer, Route
from router.ranks.prefix_index import PrefixIndex, cached_tokens, held_tokens
from router.ranks.registry import Pool, capacity, pool_key
from router.ranks.state import RankState, Reservation

PREFILL, DECODE = TEXT_STAGES
COMPUTE_WEIGHT = 3  # a second of the request's own prefill costs this much, since it delays later requests too
EXPECTED_OUTPUT = 128  # tokens, unless the request asks for fewer
SHORT_PROMPT = 100  # uncached tokens that a decode rank may compute itself, to save a handoff
MIN_PULLED_PREFIX = 512  # a shorter prefix is not worth pulling from another rank's cache
HANDOFF_SECONDS = 0.003  # a handoff's round trips
GAP_MARGIN = 0.8  # steps aim at this share of the gap target, since one may run longer than predicted
UNSPLIT_SPEEDUP = 0.9  # a decode rank takes a long prompt only if that cuts the time to first token to this share
MIN_PREFILL_SHARE = 0.05  # of a step, however busy its rank is with decoding
BACKLOG_SLACK_SECONDS = 0.05  # if other routers have added more prefill than this, the rank refuses and we choose again


def token_gap(rank: RankState) -> float:
    """The time between tokens on this rank, if it decodes one more request."""
    speeds = rank.payload.speeds
    return 1 / speeds[DECODE] + (rank.decoding + 1) / speeds[PREFILL]


class TextPlacement:
    """Finds the cheapest route for one request through one pool. Costs are in predicted seconds."""

    def __init__(self, placer: Placer, index: PrefixIndex, pool: Pool, work: TextWork, hints: list[int]) -> None:
        self._placer, self._settings = placer, placer.settings
        self._pool, self._work = pool, work
        self._hints = hints if work.prompt_logprobs is None else []  # a prompt that is scored is computed in full
        self._has_alternatives = placer.settings.policy == "predicted" and len(pool) > 1
        self._prefill_length = len(work.prompt) + len(work.output)
        self._max_length = len(work.prompt) + work.max_tokens
        self._expected_output = min(self._max_length - self._prefill_length, EXPECTED_OUTPUT)
        self._holders = [
            rank for rank in index.holders(self._hints) if rank.ready and pool_key(rank.payload) == pool.key
        ]
        self._cached_on: dict[RankState, int] = {}
        self._peer_prefix, self._peer = 0, None  # the longest prefix that could be pulled, and the rank that has it
        # A window or a state resumes only where an earlier text ended, and the longest holder is where that one was
        # decoded. What another rank has cached of the prompt may be of no use.
        self._needs_checkpoint = any(rank.payload.cache_groups for rank in self._holders)
        self._min_pulled = 1 if self._needs_checkpoint else MIN_PULLED_PREFIX
        for rank in self._holders if self._prefill_length > self._min_pulled else ():
            prefix = min(cached_tokens(rank, self._hints, soon=False), self._prefill_length - 1)
            if prefix > self._peer_prefix and rank.fits(self._new_pages(rank, prefix)):
                self._peer_prefix, self._peer = prefix, rank

    def best(self) -> Route | None:
        if self._settings.policy != "predicted":
            return self._baseline()
        if DECODE not in self._work.stages:
            return self._on_one_rank(self._candidates(PREFILL, False), (PREFILL,))
        routes = self._on_one_rank(self._mixed_candidates(), TEXT_STAGES), self._split()
        best = min(filter(None, routes), key=lambda route: route.cost, default=None)
        if self._settings.split == "auto" and (unsplit := self._across_roles(best)):
            return unsplit
        return best

    # Which ranks have room.

    def _pages(self, rank: RankState, decodes: bool) -> int:
        reserve = rank.payload.dec_token_num if decodes else 0
        return self._new_pages(rank, min(self._prefill_length + reserve, self._max_length))

    def _new_pages(self, rank: RankState, tokens: int) -> int:
        """The free pages that this many of the request's tokens take. A prefix that other tasks hold takes none."""
        reusable = min(self._prefill_length - 1, tokens)  # the last token is always computed
        shared = min(held_tokens(rank, self._hints), reusable)
        return rank.payload.pages_for(tokens) - shared // rank.payload.block_size

    def _fits(self, rank: RankState, decodes: bool) -> bool:
        return rank.fits(self._pages(rank, decodes)) and (not decodes or self._max_length <= capacity(rank))

    def _with_room(self, ranks: list[RankState], decodes: bool) -> list[RankState]:
        if not ranks:
            return []
        roles = ranks[0].payload.splitwise_role, ranks[-1].payload.splitwise_role  # they are sorted by role
        holders = [rank for rank in self._holders if rank.payload.splitwise_role in roles]
        return self._placer.candidates(ranks, lambda rank: self._fits(rank, decodes), holders)

    def _candidates(self, stage: Stage, decodes: bool) -> list[RankState]:
        return self._with_room(self._pool.by_stage[stage], decodes)

    def _mixed_candidates(self) -> list[RankState]:
        """Mixed ranks, or those that stand in for a role with no rank left."""
        roles = self._pool.by_role
        if roles[Role.MIXED] or (roles[Role.PREFILL] and roles[Role.DECODE]):
            return self._with_room(roles[Role.MIXED], True)
        return self._candidates(DECODE, True)

    # What each choice costs.

    def _cached(self, rank: RankState) -> int:
        if rank not in self._cached_on:
            self._cached_on[rank] = min(cached_tokens(rank, self._hints, soon=True), self._prefill_length - 1)
        return self._cached_on[rank]

    def _speed(self, rank: RankState) -> float:
        """Beside requests that decode, prefill gets only the part of each step that the gap target leaves over."""
        paced = rank.decoding and rank.payload.splitwise_role is not Role.MIXED
        share = max(1 - token_gap(rank) / (GAP_MARGIN * self._settings.gap_target), MIN_PREFILL_SHARE) if paced else 1.0
        return rank.payload.speeds[PREFILL] * share

    def _handoff(self, tokens: int, rank: RankState) -> float:
        return HANDOFF_SECONDS + rank.payload.pages_for(tokens) * rank.payload.block_bytes / self._placer.handoff_speed

    def _hop(self, rank: RankState, stages: tuple[Stage, ...], cached: int = 0) -> Hop:
        decodes = DECODE in stages
        work = {PREFILL: self._prefill_length - cached} if PREFILL in stages else {}
        hop = Hop(rank, stages, Reservation(1, self._pages(rank, decodes), decodes, work), cached)
        # A rank makes a later prompt wait for a prefix that it is computing, but not for one that it is pulling.
        hop.hints = self._hints if PREFILL in stages else []
        if rank.payload.splitwise_role is not Role.MIXED and PREFILL in stages:
            hop.max_step_seconds = GAP_MARGIN * self._settings.gap_target
        if PREFILL in stages and self._has_alternatives:
            hop.max_backlog = rank.backlog(PREFILL) + int(BACKLOG_SLACK_SECONDS * rank.payload.speeds[PREFILL])
        return hop

    def _prefill_cost(self, rank: RankState) -> tuple[float, bool]:
        """What prefill costs on this rank, and whether that includes pulling the prefix from the peer."""
        speed, cached = self._speed(rank), self._cached(rank)
        wait = rank.backlog(PREFILL) / speed
        alone = wait + COMPUTE_WEIGHT * (self._prefill_length - cached) / speed
        if self._peer is None or self._peer_prefix - cached < self._min_pulled:
            return alone, False
        own = (self._prefill_length - self._peer_prefix) / speed + self._handoff(self._peer_prefix - cached, rank)
        penalty = self._placer.penalty(self._peer, rank)
        pulled = wait + COMPUTE_WEIGHT * own + penalty, True
        if not self._needs_checkpoint:
            return min((alone, False), pulled)
        # Without the peer's checkpoint, the whole prompt may have to be computed again.
        return (alone + COMPUTE_WEIGHT * cached / speed, False) if penalty else pulled

    def _prefill(self, rank: RankState, stages: tuple[Stage, ...], pulls_prefix: bool) -> list[Hop]:
        if not pulls_prefix or self._peer is None:
            return [self._hop(rank, stages, self._cached(rank))]
        source = Hop(self._peer, (), Reservation(1, self._new_pages(self._peer, self._peer_prefix)))
        return [source, self._hop(rank, stages, self._peer_prefix)]

    def _on_one_rank(self, ranks: list[RankState], stages: tuple[Stage, ...]) -> Route | None:
        options = []
        for rank in ranks:
            cost, pulls_prefix = self._prefill_cost(rank)
            options.append(
                (cost + (self._expected_output * token_gap(rank) if DECODE in stages else 0), pulls_prefix, rank)
            )
        if not options:
            return None
        cost, pulls_prefix, rank = min(options, key=itemgetter(0))
        return Route(cost, self._prefill(rank, stages, pulls_prefix))

    def _split(self) -> Route | None:
        roles = self._pool.by_role
        senders, receivers = roles[Role.PREFILL] or roles[Role.MIXED], roles[Role.DECODE] or roles[Role.MIXED]
        if senders is receivers or not (fitting := self._with_room(receivers, True)):
            return None
        options = sorted(
            ((*self._prefill_cost(rank), rank) for rank in self._with_room(senders, False)), key=itemgetter(0)
        )
        costs = {
            rank: self._expected_output * token_gap(rank)
            + self._handoff(self._prefill_length - self._cached(rank), rank)
            for rank in fitting
        }
        pairs = []
        for cost, pulls_prefix, sender in options:
            totals = {rank: cost + costs[rank] + self._placer.penalty(sender, rank) for rank in fitting}
            receiver = min(fitting, key=totals.__getitem__)
            pairs.append((totals[receiver], pulls_prefix, sender, receiver))
            if totals[receiver] < BACKOFF_COST:
                break  # other senders matter only if this one can reach no receiver
        if not pairs:
            return None
        cost, pulls_prefix, sender, receiver = min(pairs, key=itemgetter(0))
        if cost >= BACKOFF_COST and self._reachable(sender, receivers):
            return None  # wait for room on a receiver that it can reach
        return Route(cost, [*self._prefill(sender, (PREFILL,), pulls_prefix), self._hop(receiver, (DECODE,))])

    def _reachable(self, sender: RankState, receivers: list[RankState]) -> list[RankState]:
        """The receivers that could hold the request, and whose last handoff from this sender did not fail."""
        return [
            rank for rank in receivers if self._max_length <= capacity(rank) and not self._placer.penalty(sender, rank)
        ]

    # With `--split auto`.

    def _across_roles(self, best: Route | None) -> Route | None:
        """A route on which one rank does the other role's work as well, if the targets allow it."""
        roles, settings = self._pool.by_role, self._settings
        if not (roles[Role.PREFILL] and roles[Role.DECODE]):
            return None
        to_beat, cached, prefill_is_idle = settings.first_token_target, 0, False
        if best:
            hop = next(hop for hop in best.hops if PREFILL in hop.stages)
            to_beat, cached = UNSPLIT_SPEEDUP * self._first_token(hop.rank, hop.cached), hop.cached
            prefill_is_idle = not (hop.rank.backlog(PREFILL) or hop.rank.decoding)
        if best and len(best.hops) > 1 and self._placer.penalty(best.hops[-2].rank, best.hops[-1].rank):
            to_beat, prefill_is_idle = float("inf"), False
        allowed = []
        for rank in self._with_room(roles[Role.DECODE], True):
            if rank.decoding and token_gap(rank) >= GAP_MARGIN * settings.gap_target:
                continue
            seconds = self._first_token(rank, self._cached(rank))
            recompute_cost = (COMPUTE_WEIGHT - 1) * max(cached - self._cached(rank), 0) / self._speed(rank)
            surely_cached = 0 if self._needs_checkpoint else self._cached(rank)
            short = self._prefill_length - surely_cached <= SHORT_PROMPT and not rank.backlog(PREFILL)
            # Don't slow streams while the prefill rank is idle, even if that rank was once measured as slow.
            spares_nothing = prefill_is_idle and rank.decoding and self._cached(rank) <= cached
            if (seconds + recompute_cost < to_beat and not spares_nothing) or (
                short and seconds <= settings.first_token_target
            ):
                allowed.append((seconds + self._expected_output * token_gap(rank), rank))
        if allowed:
            cost, rank = min(allowed, key=itemgetter(0))
            return Route(cost, [self._hop(rank, TEXT_STAGES, self._cached(rank))])
        if best is None or token_gap(best.hops[-1].rank) > settings.gap_target:
            idle = [rank for rank in self._with_room(roles[Role.PREFILL], True) if not rank.backlog(PREFILL)]
            return self._on_one_rank([rank for rank in idle if token_gap(rank) <= settings.gap_target], TEXT_STAGES)
        return None

    def _first_token(self, rank: RankState, cached: int) -> float:
        return (rank.backlog(PREFILL) + self._prefill_length - cached) / self._speed(rank)

    def _baseline(self) -> Route | None:
        """The route of the round-robin or the least-loaded policy."""
        stages = self._work.stages
        fitting = [self._candidates(stage, stage is DECODE) for stage in stages]
        if not all(fitting):
            return None
        first = self._placer.baseline(fitting[0], PREFILL)
        if first in fitting[-1]:
            return Route(0.0, [self._hop(first, stages)])
        receivers = (
            self._reachable(first, fitting[-1]) if self._reachable(first, self._pool.by_stage[DECODE]) else fitting[-1]
        )
        if not receivers:
            return None
        last = self._placer.baseline(receivers, DECODE)
        return Route(0.0, [self._hop(first, (PREFILL,)), self._hop(last, (DECODE,))])
