"""Places a text request by predicted time, and splits it only when that pays."""

from operator import itemgetter

from adapter.roles import TEXT_STAGES, Role, Stage
from adapter.work import TextWork
from router.placement.route import SHUNNED, Chooser, Route, Stop
from router.ranks.prefix_index import PrefixIndex, cached_tokens
from router.ranks.registry import Pool, capacity, pool_key
from router.ranks.state import Booking, Link

PREFILL, DECODE = TEXT_STAGES
OWN_WEIGHT = 3  # of a request's uncached work, which delays later requests too
EXPECTED_OUTPUT = 128  # tokens, unless it asks for fewer
SHORT_PROMPT = 100  # uncached tokens
LEAST_LOAN = 512  # tokens that are worth fetching from a peer's cache
HANDOFF_SECONDS = 0.003  # the round trips
PACE = 0.8  # of the gap target, which leaves room for a step that runs longer than predicted
QUICKER = 0.9  # a decode rank takes a long prompt only if that cuts the wait to this share
LEAST_SHARE = 0.05
SURPRISE_SECONDS = 0.05  # of other routers' work, past which a choice is worth making again


def gap_on(link: Link) -> float:
    """The time between tokens there, with one more request."""
    speeds = link.payload.speeds
    return 1 / speeds[DECODE] + (link.decoding + 1) / speeds[PREFILL]


class TextPlacement:
    """Weighs the routes of one request through one pool."""

    def __init__(self, chooser: Chooser, index: PrefixIndex, pool: Pool, work: TextWork, hints: list[int]) -> None:
        self._chooser, self._settings = chooser, chooser.settings
        self._pool, self._work = pool, work
        self._hints = hints if work.prompt_logprobs is None else []  # scoring a prompt takes computing it
        self._choosy = chooser.settings.policy == "predicted" and len(pool) > 1
        self._given = len(work.prompt) + len(work.output)
        self._total = len(work.prompt) + work.max_tokens
        self._expected = min(self._total - self._given, EXPECTED_OUTPUT)
        self._holders = [
            link for link in index.holders(self._hints) if link.ready and pool_key(link.payload) == pool.key
        ]
        self._known: dict[Link, int] = {}
        self._lent, self._lender = 0, None
        for link in self._holders if self._given > LEAST_LOAN else ():
            lent = min(cached_tokens(link, self._hints, soon=False), self._given - 1)
            if lent > self._lent and link.fits(link.payload.blocks_for(lent)):
                self._lent, self._lender = lent, link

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

    def _blocks(self, link: Link, decodes: bool) -> int:
        payload = link.payload
        return payload.blocks_for(min(self._given + payload.dec_token_num, self._total) if decodes else self._given)

    def _fits(self, link: Link, decodes: bool) -> bool:
        return link.fits(self._blocks(link, decodes)) and (not decodes or self._total <= capacity(link))

    def _among(self, links: list[Link], decodes: bool) -> list[Link]:
        if not links:
            return []
        roles = links[0].payload.splitwise_role, links[-1].payload.splitwise_role  # they are sorted by role
        holders = [link for link in self._holders if link.payload.splitwise_role in roles]
        return self._chooser.candidates(links, lambda link: self._fits(link, decodes), holders)

    def _candidates(self, stage: Stage, decodes: bool) -> list[Link]:
        return self._among(self._pool.by_stage[stage], decodes)

    def _whole_candidates(self) -> list[Link]:
        """Mixed ranks, or those that stand in for a role with no rank left."""
        roles = self._pool.by_role
        if roles[Role.MIXED] or (roles[Role.PREFILL] and roles[Role.DECODE]):
            return self._among(roles[Role.MIXED], True)
        return self._candidates(DECODE, True)

    # What each choice costs.

    def _cached(self, link: Link) -> int:
        if link not in self._known:
            self._known[link] = min(cached_tokens(link, self._hints, soon=True), self._given - 1)
        return self._known[link]

    def _speed(self, link: Link) -> float:
        """Beside requests that decode, prefill gets only the part of each step that the gap target leaves over."""
        paced = link.decoding and link.payload.splitwise_role is not Role.MIXED
        share = max(1 - gap_on(link) / (PACE * self._settings.gap_target), LEAST_SHARE) if paced else 1.0
        return link.payload.speeds[PREFILL] * share

    def _handoff(self, tokens: int, link: Link) -> float:
        return (
            HANDOFF_SECONDS + link.payload.blocks_for(tokens) * link.payload.block_bytes / self._chooser.handoff_speed
        )

    def _stop(self, link: Link, stages: tuple[Stage, ...], cached: int = 0) -> Stop:
        decodes = DECODE in stages
        work = {PREFILL: self._given - cached} if PREFILL in stages else {}
        stop = Stop(link, stages, Booking(1, self._blocks(link, decodes), decodes, work), cached)
        stop.hints = self._hints if PREFILL in stages else []  # a later prompt there would wait for no pull
        if link.payload.splitwise_role is not Role.MIXED and PREFILL in stages:
            stop.gap = PACE * self._settings.gap_target
        if PREFILL in stages and self._choosy:
            stop.patience = link.backlog(PREFILL) + int(SURPRISE_SECONDS * link.payload.speeds[PREFILL])
        return stop

    def _quote(self, link: Link) -> tuple[float, bool]:
        """What prefill costs there, and whether that is with a loan."""
        speed, cached = self._speed(link), self._cached(link)
        wait = link.backlog(PREFILL) / speed
        alone = wait + OWN_WEIGHT * (self._given - cached) / speed
        if self._lender is None or self._lent - cached < LEAST_LOAN:
            return alone, False
        own = (self._given - self._lent) / speed + self._handoff(self._lent - cached, link)
        return min((alone, False), (wait + OWN_WEIGHT * own + self._chooser.penalty(self._lender, link), True))

    def _prefill(self, link: Link, stages: tuple[Stage, ...], borrows: bool) -> list[Stop]:
        if not borrows or self._lender is None:
            return [self._stop(link, stages, self._cached(link))]
        loan = Stop(self._lender, (), Booking(1, self._lender.payload.blocks_for(self._lent)))
        return [loan, self._stop(link, stages, self._lent)]

    def _on_one(self, links: list[Link], stages: tuple[Stage, ...]) -> Route | None:
        quotes = []
        for link in links:
            cost, borrows = self._quote(link)
            quotes.append((cost + (self._expected * gap_on(link) if DECODE in stages else 0), borrows, link))
        if not quotes:
            return None
        cost, borrows, link = min(quotes, key=itemgetter(0))
        return Route(cost, self._prefill(link, stages, borrows))

    def _split(self) -> Route | None:
        roles = self._pool.by_role
        senders, receivers = roles[Role.PREFILL] or roles[Role.MIXED], roles[Role.DECODE] or roles[Role.MIXED]
        if senders is receivers or not (fitting := self._among(receivers, True)):
            return None
        quotes = sorted(((*self._quote(link), link) for link in self._among(senders, False)), key=itemgetter(0))
        costs = {
            link: self._expected * gap_on(link) + self._handoff(self._given - self._cached(link), link)
            for link in fitting
        }
        pairs = []
        for cost, borrows, sender in quotes:
            totals = {link: cost + costs[link] + self._chooser.penalty(sender, link) for link in fitting}
            receiver = min(fitting, key=totals.__getitem__)
            pairs.append((totals[receiver], borrows, sender, receiver))
            if totals[receiver] < SHUNNED:
                break  # other senders matter only if this one has no sound pair
        if not pairs:
            return None
        cost, borrows, sender, receiver = min(pairs, key=itemgetter(0))
        if cost >= SHUNNED and self._sound(sender, receivers):
            return None  # it is better to wait for room there
        return Route(cost, [*self._prefill(sender, (PREFILL,), borrows), self._stop(receiver, (DECODE,))])

    def _sound(self, sender: Link, receivers: list[Link]) -> list[Link]:
        """Those that could hold the request, and whose last handoff from this sender did not fail."""
        return [link for link in receivers if self._total <= capacity(link) and not self._chooser.penalty(sender, link)]

    # Leaving the roles.

    def _detour(self, best: Route | None) -> Route | None:
        """A route on which one rank does the other role's work as well, if the targets allow it."""
        roles, settings = self._pool.by_role, self._settings
        if not (roles[Role.PREFILL] and roles[Role.DECODE]):
            return None
        to_beat, cached, vacant = settings.first_token_target, 0, False
        if best:
            stop = next(stop for stop in best.stops if PREFILL in stop.stages)
            to_beat, cached = QUICKER * self._first_token(stop.link, stop.cached), stop.cached
            vacant = not (stop.link.backlog(PREFILL) or stop.link.decoding)
        if best and len(best.stops) > 1 and self._chooser.penalty(best.stops[-2].link, best.stops[-1].link):
            to_beat, vacant = float("inf"), False
        allowed = []
        for link in self._among(roles[Role.DECODE], True):
            if link.decoding and gap_on(link) >= PACE * settings.gap_target:
                continue
            seconds = self._first_token(link, self._cached(link))
            repeated = (OWN_WEIGHT - 1) * max(cached - self._cached(link), 0) / self._speed(link)
            short = self._given - self._cached(link) <= SHORT_PROMPT and not link.backlog(PREFILL)
            # A rank that was once measured as slow must not stand idle while streams pay for it.
            needless = vacant and link.decoding and self._cached(link) <= cached
            if (seconds + repeated < to_beat and not needless) or (short and seconds <= settings.first_token_target):
                allowed.append((seconds + self._expected * gap_on(link), link))
        if allowed:
            cost, link = min(allowed, key=itemgetter(0))
            return Route(cost, [self._stop(link, TEXT_STAGES, self._cached(link))])
        if best is None or gap_on(best.stops[-1].link) > settings.gap_target:
            idle = [link for link in self._among(roles[Role.PREFILL], True) if not link.backlog(PREFILL)]
            return self._on_one([link for link in idle if gap_on(link) <= settings.gap_target], TEXT_STAGES)
        return None

    def _first_token(self, link: Link, cached: int) -> float:
        return (link.backlog(PREFILL) + self._given - cached) / self._speed(link)

    def _baseline(self) -> Route | None:
        stages = self._work.stages
        fitting = [self._candidates(stage, stage is DECODE) for stage in stages]
        if not all(fitting):
            return None
        first = self._chooser.baseline(fitting[0], PREFILL)
        if first in fitting[-1]:
            return Route(0.0, [self._stop(first, stages)])
        receivers = self._sound(first, fitting[-1]) if self._sound(first, self._pool.by_stage[DECODE]) else fitting[-1]
        if not receivers:
            return None
        last = self._chooser.baseline(receivers, DECODE)
        return Route(0.0, [self._stop(first, (PREFILL,)), self._stop(last, (DECODE,))])
