"""Places a text request by predicted time, and splits it only when that pays."""

import math
from itertools import islice
from operator import itemgetter

from adapter.roles import TEXT_STAGES, Role, Stage
from adapter.work import TextWork
from router.placement.pictures import Encoding, PicturePlacement
from router.placement.route import BACKOFF_COST, MAX_COMPARED, Hop, Placer, Route, with_paging
from router.placement.text_costs import COMPUTE_WEIGHT, HANDOFF_SECONDS, TextCosts, kv_bytes
from router.placement.tiers import Restore, TierPlacement
from router.ranks.pool import Pool, capacity, pool_key
from router.ranks.prefix_index import HOLDERS, PrefixIndex, cached_tokens, held_tokens
from router.ranks.state import RankState, Reservation

PREFILL, DECODE = TEXT_STAGES
MIN_PULLED_PREFIX = 512  # a shorter prefix is not worth pulling from another rank's cache
NEIGHBOURS = 2  # receivers on the best sender's host that join a large pool's sample
MAX_PAIRS = 4  # once this many are priced, a costlier sender is tried only if every pair so far has backed off
BACKLOG_SLACK_SECONDS = 0.05  # if other routers have added more prefill than this, the rank refuses and we choose again


class TextPlacement:
    """Finds the cheapest route for one request through one pool. Costs are in predicted seconds."""

    def __init__(
        self, placer: Placer, index: PrefixIndex, pool: Pool, work: TextWork, hints: list[int], waited: float
    ) -> None:
        """The request has `waited` this many seconds in the router's queue."""
        self._placer, self._settings = placer, placer.settings
        self._pool, self._work, self._waited = pool, work, waited
        self._costs = TextCosts(placer, work, placer.split_share(pool.model))
        self._hints = hints if work.prompt_logprobs is None else []  # a prompt that is scored is computed in full
        self._has_alternatives = placer.settings.policy == "predicted" and len(pool) > 1
        self._prefill_length = len(work.prompt) + len(work.output)
        self._max_length = len(work.prompt) + work.max_tokens
        self._tiers = TierPlacement(index.tiers.find(self._hints, pool.key), self._prefill_length - 1)
        holders = dict.fromkeys([*index.holders(self._hints), *self._tiers.holders])
        self._holders = [rank for rank in holders if rank.ready and pool_key(rank.payload) == pool.key]
        self._pictures = PicturePlacement(placer, pool, work) if work.pictures else None
        if work.pictures:  # any other rank would take the pictures' tokens for text
            self._holders = [rank for rank in self._holders if rank.payload.processor == pool.processor]
        self._decoders_of: dict[Role, list[RankState]] = {}
        self._prefill_costs: dict[RankState, tuple[float, bool]] = {}
        self._cached_on: dict[RankState, int] = {}
        self._peer: RankState | None = None  # the rank from which others could pull the longest prefix
        self._peer_prefix = 0
        # A window or a state resumes only where an earlier text ended, and the longest holder is where that one was
        # decoded. What another rank has cached of the prompt may be of no use.
        self._needs_checkpoint = any(rank.payload.cache_groups for rank in self._holders)
        self._min_pulled = 1 if self._needs_checkpoint else MIN_PULLED_PREFIX
        self._peer_cost = 0.0  # of what the peer must first restore from a tier
        self._find_peer()

    def best(self) -> Route | None:
        if self._settings.policy != "predicted":
            return self._baseline()
        if DECODE not in self._work.stages:
            return self._on_one_rank(self._candidates(PREFILL, False), (PREFILL,))
        roles = (Role.DECODE, Role.MIXED, Role.PREFILL) if self._settings.split == "auto" else (Role.MIXED,)
        ranks = [rank for role in roles for rank in self._decoders(role)]
        prefills = self._decoders_of.get(Role.PREFILL, ())
        idle = (rank for rank in prefills if not (rank.backlog(PREFILL) or rank.decoding))
        self._costs.idle_prefill_speed = max((rank.payload.speeds[PREFILL] for rank in idle), default=math.inf)
        self._costs.compare_speedups([*ranks, *self._decoders(Role.DECODE)])
        unsplit = self._on_one_rank(ranks, TEXT_STAGES)
        return min(filter(None, (unsplit, self._split())), key=lambda route: route.cost, default=None)

    def _find_peer(self) -> None:
        """The longest prefix in a cache wins, unless restoring a longer one from a tier saves more than it costs."""
        for rank in self._holders if self._prefill_length > self._min_pulled else ():
            prefix = min(cached_tokens(rank, self._hints, soon=False), self._prefill_length - 1)
            if prefix > self._peer_prefix and rank.fits(self._new_pages(rank, prefix)):
                self._peer_prefix, self._peer = prefix, rank
        for rank in filter(None, [self._peer, *self._holders]) if self._tiers.holders else ():
            cached = min(cached_tokens(rank, self._hints, soon=False), self._peer_prefix)
            prefix, cost = self._tiers.restore(rank, cached)
            saved = COMPUTE_WEIGHT * (prefix - self._peer_prefix) / rank.payload.speeds[PREFILL]
            if saved > max(cost - self._peer_cost, 0) and rank.fits(self._new_pages(rank, prefix)):
                self._peer_prefix, self._peer, self._peer_cost = prefix, rank, cost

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
        if self._work.lora and not rank.has_slot_for(self._work.lora):
            return False
        return rank.fits(self._pages(rank, decodes)) and (not decodes or self._max_length <= capacity(rank))

    def _with_room(self, ranks: list[RankState], decodes: bool) -> list[RankState]:
        if not ranks:
            return []
        roles = ranks[0].payload.splitwise_role, ranks[-1].payload.splitwise_role  # they are sorted by role
        holders = [r for r in self._holders if r.payload.splitwise_role in roles and r.payload.can(self._work.needs)]
        if (lora := self._work.lora) and len(ranks) > MAX_COMPARED:  # a random sample would miss those that have it
            holders += islice((rank for rank in ranks if lora in rank.payload.loaded_loras), HOLDERS)
        return self._placer.candidates(ranks, lambda rank: self._fits(rank, decodes), holders)

    def _candidates(self, stage: Stage, decodes: bool) -> list[RankState]:
        return self._with_room(self._pool.by_stage[stage], decodes)

    def _decoders(self, role: Role) -> list[RankState]:
        """The ranks of this role that have room to decode the request."""
        if role not in self._decoders_of:
            self._decoders_of[role] = self._with_room(self._pool.by_role[role], True)
        return self._decoders_of[role]

    # What each choice costs.

    def _cached(self, rank: RankState) -> int:
        if rank not in self._cached_on:
            self._cached_on[rank] = min(cached_tokens(rank, self._hints, soon=True), self._prefill_length - 1)
        return self._cached_on[rank]

    def _restore(self, rank: RankState) -> Restore:
        return self._tiers.restore(rank, self._cached(rank))

    def _hop(self, rank: RankState, stages: tuple[Stage, ...], cached: int = 0) -> Hop:
        decodes = DECODE in stages
        work = {PREFILL: self._prefill_length - cached} if PREFILL in stages else {}
        hop = Hop(rank, stages, Reservation(1, self._pages(rank, decodes), decodes, work, lora=self._work.lora), cached)
        # A rank makes a later prompt wait for a prefix that it is computing, but not for one that it is pulling.
        hop.hints = self._hints if PREFILL in stages else []
        if rank.payload.splitwise_role is not Role.MIXED and PREFILL in stages:
            hop.max_step_seconds = self._costs.step_limit(rank, self._waited)
        if PREFILL in stages and self._has_alternatives:
            hop.max_backlog = rank.backlog(PREFILL) + int(BACKLOG_SLACK_SECONDS * rank.payload.speeds[PREFILL])
        return hop

    def _with_paging(self, cost: float, rank: RankState) -> float:
        lacks_adapter = self._work.lora and not rank.has_loaded(self._work.lora)
        return with_paging(cost) if lacks_adapter else cost

    def _decode_cost(self, rank: RankState) -> float:
        return self._with_paging(self._costs.decode(rank), rank)

    def _prefill_cost(self, rank: RankState) -> tuple[float, bool]:
        """What prefill costs on this rank, and whether that includes pulling the prefix from the peer."""
        if rank not in self._prefill_costs:
            cost, pulls_prefix = self._price_prefill(rank)
            if self._pictures:
                cost, pulls_prefix = self._with_pictures(self._pictures, rank, cost, pulls_prefix)
            self._prefill_costs[rank] = self._with_paging(cost, rank), pulls_prefix
        return self._prefill_costs[rank]

    def _encoding(self, pictures: PicturePlacement, rank: RankState, pulls_prefix: bool) -> Encoding:
        if pulls_prefix:
            return pictures.choose(rank, self._peer_prefix, alone=True)
        # A prefix that it is only about to compute may be waiting for these very pictures.
        return pictures.choose(rank, self._tiers.restore(rank, cached_tokens(rank, self._hints, soon=False)).tokens)

    def _with_pictures(
        self, pictures: PicturePlacement, rank: RankState, cost: float, pulls_prefix: bool
    ) -> tuple[float, bool]:
        """A task has one source, so a rank that pulls a prefix encodes the pictures after it itself."""
        options = [(cost + self._encoding(pictures, rank, pulls_prefix).cost, pulls_prefix)]
        if pulls_prefix:
            alone = self._costs.queueing(rank) + self._costs.prefill(self._prefill_length - self._cached(rank), rank)
            options.append((alone + self._encoding(pictures, rank, False).cost, False))
        return min(options)

    def _price_prefill(self, rank: RankState) -> tuple[float, bool]:
        costs, cached = self._costs, self._cached(rank)
        wait = costs.queueing(rank)
        if self._needs_checkpoint and rank.payload.splitwise_role is Role.DECODE:
            wait += costs.stall(cached, rank)  # its streams would pay if the hit proved to have no checkpoint
        restore = self._restore(rank)
        alone = wait + restore.cost + costs.prefill(self._prefill_length - restore.tokens, rank)
        if self._peer is None or self._peer_prefix - cached < self._min_pulled:
            return alone, False
        penalty = self._placer.penalty(self._peer, rank)
        pull = costs.prefix_pull(self._peer_prefix - cached, self._peer, rank) + self._peer_cost + penalty
        pulled = wait + pull + costs.prefill(self._prefill_length - self._peer_prefix, rank), True
        if not self._needs_checkpoint or restore.tokens >= self._peer_prefix:
            return min((alone, False), pulled)
        # Without the peer's checkpoint, the whole prompt may have to be computed again.
        return (alone + costs.prefill(cached, rank), False) if penalty else pulled

    def _handoff_cost(self, sender: RankState, pulls_prefix: bool, receiver: RankState) -> float:
        computed = self._prefill_length - (self._peer_prefix if pulls_prefix else self._restore(sender).tokens)
        moved = self._prefill_length - self._cached(receiver)
        return self._costs.handoff(computed, moved, sender, receiver) + self._placer.penalty(sender, receiver)

    # The routes.

    def _encode(self, hops: list[Hop], pulls_prefix: bool) -> list[Hop]:
        """The hops up to prefill, with an encode rank before them if that pays."""
        if not (pictures := self._pictures):
            return hops
        return pictures.before(hops[-1], self._encoding(pictures, hops[-1].rank, pulls_prefix)) + hops

    def _prefill(self, rank: RankState, stages: tuple[Stage, ...], pulls_prefix: bool) -> list[Hop]:
        if not pulls_prefix or self._peer is None:
            return self._encode([self._hop(rank, stages, self._restore(rank).tokens)], False)
        source = Hop(self._peer, (), Reservation(1, self._new_pages(self._peer, self._peer_prefix)))
        hop = self._hop(rank, stages, self._peer_prefix)
        hop.reservation.pulled = kv_bytes(self._peer_prefix - self._cached(rank), rank)
        return self._encode([source, hop], True)

    def _on_one_rank(self, ranks: list[RankState], stages: tuple[Stage, ...]) -> Route | None:
        options = []
        for rank in ranks:
            cost, pulls_prefix = self._prefill_cost(rank)
            options.append((cost + (self._decode_cost(rank) if DECODE in stages else 0), pulls_prefix, rank))
        if not options:
            return None
        cost, pulls_prefix, rank = min(options, key=itemgetter(0))
        return Route(cost, self._prefill(rank, stages, pulls_prefix))

    def _split(self) -> Route | None:
        roles = self._pool.by_role
        sending, receiving = (role if roles[role] else Role.MIXED for role in (Role.PREFILL, Role.DECODE))
        if sending is receiving or not (fitting := self._decoders(receiving)):
            return None
        senders = self._with_room(roles[sending], False)
        if not (options := sorted(((*self._prefill_cost(rank), rank) for rank in senders), key=itemgetter(0))):
            return None
        if len(roles[receiving]) > MAX_COMPARED:  # a random sample would miss the fastest links
            neighbours = self._pool.by_host.get((options[0][2].payload.host, receiving), [])
            fitting = fitting + [rank for rank in neighbours[:NEIGHBOURS] if self._fits(rank, True)]
        receivers = sorted(((self._decode_cost(rank), rank) for rank in fitting), key=itemgetter(0))
        best = math.inf, False, options[0][2], fitting[0]
        for tried, (prefill, pulls_prefix, sender) in enumerate(options):
            if tried * len(receivers) >= MAX_PAIRS and best[0] < BACKOFF_COST:
                break
            for decode, receiver in receivers:
                if prefill + decode + HANDOFF_SECONDS >= best[0]:
                    break  # no link could make up for that
                if (cost := prefill + decode + self._handoff_cost(sender, pulls_prefix, receiver)) < best[0]:
                    best = cost, pulls_prefix, sender, receiver
        cost, pulls_prefix, sender, receiver = best
        if cost >= BACKOFF_COST and self._reachable(sender, roles[receiving]):
            return None  # wait for room on a receiver that it can reach
        last = self._hop(receiver, (DECODE,))
        last.reservation.pulled = kv_bytes(self._prefill_length - self._cached(receiver), receiver)
        return Route(cost, [*self._prefill(sender, (PREFILL,), pulls_prefix), last])

    def _reachable(self, sender: RankState, receivers: list[RankState]) -> list[RankState]:
        """The receivers that could hold the request, and whose last handoff from this sender did not fail."""
        return [
            rank for rank in receivers if self._max_length <= capacity(rank) and not self._placer.penalty(sender, rank)
        ]

    def _baseline(self) -> Route | None:
        """The route of the round-robin or the least-loaded policy."""
        stages = self._work.stages
        fitting = [self._candidates(stage, stage is DECODE) for stage in stages]
        if not all(fitting):
            return None
        first = self._placer.baseline(fitting[0], PREFILL)
        if first in fitting[-1]:
            return Route(0.0, self._encode([self._hop(first, stages)], False))
        receivers = (
            self._reachable(first, fitting[-1]) if self._reachable(first, self._pool.by_stage[DECODE]) else fitting[-1]
        )
        if not receivers:
            return None
        last = self._placer.baseline(receivers, DECODE)
        return Route(0.0, [*self._encode([self._hop(first, (PREFILL,))], False), self._hop(last, (DECODE,))])
