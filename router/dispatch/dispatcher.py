"""All of a router's decisions: which requests it takes in, and when and where each runs."""

import logging
import math
import random
from collections.abc import Sequence

from adapter.card import TextCard
from adapter.messages import Command, Reply, SetRole
from adapter.roles import Role
from adapter.work import TextWork
from metrics.router import RouterMetrics
from router.dispatch.attempts import Relay
from router.dispatch.queue import Offer, Waitlist
from router.dispatch.request_state import Flight
from router.placement.image import place_image
from router.placement.rebalance import Balance
from router.placement.route import Chooser, Route
from router.placement.text import TextPlacement
from router.ranks.monitor import Watch
from router.ranks.prefix_index import hints_of
from router.ranks.registry import Pool, PoolKey
from router.request import End, Outcome, Refusal, Request
from router.settings import DispatchSettings

log = logging.getLogger("baton.router")


class Dispatcher:
    """A state machine with no sockets or clocks. Whoever drives it calls `flush` after each change."""

    def __init__(self, settings: DispatchSettings, rng: random.Random) -> None:
        self.settings = settings
        self.metrics = RouterMetrics()
        self.flights: dict[Request, Flight] = {}
        self.waitlists: dict[str, Waitlist] = {}
        self.watch = Watch(
            settings,
            lambda link, events: self.relay.on_events(link, events),
            lambda link, loss: self.relay.on_loss(link, loss),
        )
        self.fleet = self.watch.fleet
        self._chooser = Chooser(settings, rng)
        self.relay = Relay(self.watch.index, self._chooser, self.metrics, rng, self._enqueue, self._forget)
        self.watch.wants_lead = settings.rebalance
        self._balances: dict[tuple[str, PoolKey], Balance] = {}
        self._now = 0.0
        self._due = False  # a queue may be able to move
        self._on_trial: dict[str, Flight] = {}  # each model's one suspect

    def _set_time(self, now: float) -> None:
        self._now = self.relay.now = self._chooser.now = now

    # From clients.

    def check_room(self) -> None:
        models = self.fleet.models
        if models and all(map(self._queue_is_full, models)):
            # The request has not been read, so it is counted under a model only if there is just one.
            self.relay.timing(next(iter(models)) if len(models) == 1 else "").refuse(Outcome.OVERLOADED, 1)
            raise self._overloaded()

    def _queue_is_full(self, model: str) -> bool:
        return len(self.waitlists.get(model, ())) >= self.settings.max_queue

    def _overloaded(self) -> Refusal:
        return Refusal(Outcome.OVERLOADED, f"The queue is full, at {self.settings.max_queue} requests. Retry shortly.")

    def submit(self, requests: Sequence[Request], now: float) -> None:
        self._set_time(now)
        for request in requests[:1]:
            if refusal := self._refusal(request):
                self.relay.timing(request.model.name).refuse(refusal.outcome, len(requests))
                raise refusal
        for request in requests:
            self.flights[request] = flight = Flight(request, now)
            self._enqueue(flight)

    def _refusal(self, request: Request) -> Refusal | None:
        name = request.model.name
        if self._queue_is_full(name):
            return self._overloaded()
        for pool in self.fleet.pools.get(name, ()):
            if pool.serves(request.work.stages):
                return None
        restarting = self._now - self.fleet.route_lost.get(name, -math.inf) < self.settings.recovery_timeout
        return None if restarting else Refusal(Outcome.NO_ROUTE, self._why_no_route(request))

    def _why_no_route(self, request: Request) -> str:
        pools = self.fleet.pools.get(request.model.name, [])
        missing = {stage.role for stage in request.work.stages if not any(pool.by_stage[stage] for pool in pools)}
        cause = f"no {' or '.join(sorted(missing))} rank is ready" if missing else "no ready ranks fit together"
        return f"There is no route for {request.model.name}: {cause}. /ranks shows each rank's state."

    def close(self, request: Request, outcome: Outcome, now: float) -> None:
        self._set_time(now)
        if flight := self.flights.get(request):
            self.relay.end(flight, End(outcome), quietly=True)

    def end_all(self, message: str) -> None:
        for flight in list(self.flights.values()):
            self.relay.end(flight, End(Outcome.NO_ROUTE, message))

    # From ranks.

    def on_reply(self, address: str, reply: Reply, now: float) -> None:
        self._set_time(now)
        self.watch.on_reply(address, reply, now)

    def on_hangup(self, address: str, now: float) -> None:
        self._set_time(now)
        self.watch.on_hangup(address)

    def tick(self, now: float) -> None:
        self._set_time(now)
        self.watch.wants_room = any(self.waitlists.values())
        self.watch.tick(now)
        self._refresh()
        self.fleet.prune(now - self.settings.recovery_timeout)
        self._due = True
        for waitlist in self.waitlists.values():
            for flight in waitlist:
                if now - flight.queued < self.settings.queue_timeout:
                    break
                message = f"No rank had room for {self.settings.queue_timeout:g} s. Retry shortly."
                self.relay.end(flight, End(Outcome.OVERLOADED, message))
        if self.settings.rebalance:
            self._rebalance()

    @property
    def calm(self) -> bool:
        """Whether the next tick can wait for a whole heartbeat."""
        return self.watch.calm and not self.settings.rebalance and not any(self.waitlists.values())

    def _rebalance(self) -> None:
        now, before, self._balances = self._now, self._balances, {}
        for name, pools in self.fleet.pools.items():
            works = [flight.work for flight in self.waitlists.get(name, ())]
            queued = sum(len(work.prompt) for work in works if isinstance(work, TextWork))
            for pool in pools:
                balance = before.get((name, pool.key)) or Balance(len(pool.by_role[Role.PREFILL]), now, now)
                self._balances[name, pool.key] = balance
                if change := balance.review(pool, queued, self.settings, now):
                    link, role = change
                    log.info("the load asks for another %s rank: changing %s", role, link.payload.rank_id)
                    self.relay.order(link, SetRole(role))

    def flush(self) -> list[tuple[str, Command]]:
        """Places what now fits, and gives what is to be sent, by address and in order."""
        self._refresh()
        if self._due or self.watch.room_grew:
            for waitlist in self.waitlists.values():
                waitlist.serve(self._offer)
            self._due = self.watch.room_grew = False
        # Polls go first: each counts only the dispatches that were made before it.
        outbox, self.watch.outbox = self.watch.outbox, []
        outbox += [(link.address, dispatch) for link in self.relay.ordered for dispatch in link.dispatches()]
        self.relay.ordered.clear()
        return outbox

    def _refresh(self) -> None:
        self._due |= self.fleet.refresh(self._now)

    # The queue.

    def _enqueue(self, flight: Flight) -> None:
        name = flight.request.model.name
        if name not in self.waitlists:
            self.waitlists[name] = Waitlist()
        self.waitlists[name].add(flight)
        self._due = True

    def _forget(self, flight: Flight) -> None:
        name = flight.request.model.name
        del self.flights[flight.request]
        self.waitlists[name].discard(flight)
        if self._on_trial.get(name) is flight:
            del self._on_trial[name]

    def _offer(self, flight: Flight) -> Offer:
        name = flight.request.model.name
        pools = [pool for pool in self.fleet.pools.get(name, ()) if self._could_serve(pool, flight)]
        if not pools:
            return self._wait_for_route(flight)
        flight.no_route_since = None
        tried = self._on_trial.get(name)
        if flight.suspect and tried and tried.suspect and tried.legs:
            return Offer.PASS
        routes = [route for pool in pools if (route := self._place(pool, flight))]
        if not routes:
            return Offer.NO_ROOM
        if flight.suspect:
            self._on_trial[name] = flight
        self.relay.launch(flight, min(routes, key=lambda route: (route.cost, len(route.stops[-1].link.legs))))
        return Offer.GONE

    @staticmethod
    def _could_serve(pool: Pool, flight: Flight) -> bool:
        work, card = flight.work, flight.request.model.card
        if not pool.serves(work.stages) or flight.fingerprint not in (None, pool.key[0]):
            return False
        if isinstance(work, TextWork) and isinstance(card, TextCard) and isinstance(pool.card, TextCard):
            fits = len(work.prompt) + work.max_tokens - work.embed <= pool.max_tokens
            return fits and card.tokenizer == pool.card.tokenizer
        return type(card) is type(pool.card)

    def _wait_for_route(self, flight: Flight) -> Offer:
        if flight.no_route_since is None:
            flight.no_route_since = self._now
        if self._now - flight.no_route_since < self.settings.recovery_timeout:
            return Offer.PASS
        self.relay.end(flight, End(Outcome.NO_ROUTE, self._why_no_route(flight.request)))
        return Offer.GONE

    def _place(self, pool: Pool, flight: Flight) -> Route | None:
        work = flight.work
        if not isinstance(work, TextWork):
            return place_image(self._chooser, pool, work)
        block_size = pool.by_stage[work.stages[0]][0].payload.block_size
        if block_size not in flight.hints:
            flight.hints[block_size] = hints_of(work.prompt + work.output, work.cache_salt, block_size)
        return TextPlacement(self._chooser, self.watch.index, pool, work, flight.hints[block_size]).best()
