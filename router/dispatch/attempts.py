"""Carries an attempt from rank to rank, and its results to the client."""

import logging
import random
from collections.abc import Callable

from adapter.messages import (
    CacheChanged,
    Cancel,
    Checkpoint,
    Continue,
    Done,
    Event,
    LegEvent,
    Offered,
    Order,
    Output,
    Reason,
    Received,
    Returned,
    Started,
    Submit,
)
from adapter.results import Preview, PromptScores, Token
from adapter.roles import Stage
from adapter.work import TextWork
from metrics.router import RouterMetrics
from router.dispatch.request_metrics import Timing
from router.dispatch.request_state import CHOOSY_ATTEMPTS, CLEARING_TOKENS, Flight, Leg
from router.placement.route import Chooser, Route
from router.ranks.prefix_index import PrefixIndex
from router.ranks.state import Link, Loss
from router.request import End, Outcome

log = logging.getLogger("baton.router")


class Relay:
    """An attempt stops in one of two ways: its request ends, or `requeue` gets it for another."""

    def __init__(
        self,
        index: PrefixIndex,
        chooser: Chooser,
        metrics: RouterMetrics,
        rng: random.Random,
        requeue: Callable[[Flight], None],
        forget: Callable[[Flight], None],
    ) -> None:
        self.now = 0.0
        self.ordered: dict[Link, None] = {}  # the links that have orders to send
        self.on_end: Callable[[Flight, Outcome, float], None] = lambda flight, outcome, now: None
        self._index, self._chooser, self._metrics, self._rng = index, chooser, metrics, rng
        self._requeue, self._forget = requeue, forget
        self._name = rng.randbytes(4).hex()
        self._attempts = 0
        self._legs: dict[str, Leg] = {}  # by id; those that are planned or running
        self._timings: dict[str, Timing] = {}

    def timing(self, model: str) -> Timing:
        if model not in self._timings:
            self._timings[model] = Timing(self._metrics, model)
        return self._timings[model]

    def _timing_of(self, flight: Flight) -> Timing:
        return self.timing(flight.request.model.name)

    def order(self, link: Link, order: Order) -> int:
        self.ordered[link] = None
        return link.order(order)

    def launch(self, flight: Flight, route: Route) -> None:
        """Books the whole route, and submits its first leg. Each further leg follows when the one before offers."""
        self._attempts += 1
        flight.attempts += 1
        flight.key = self._rng.randbytes(16)
        flight.request.route = {stage: stop.link.payload.rank_id for stop in route.stops for stage in stop.stages}
        for number, stop in enumerate(route.stops):
            name = f"{self._name}.{self._attempts}.{number}"
            leg = self._legs[name] = Leg(name, flight, stop.link, stop.stages, stop)
            stop.link.legs[name] = 0
            stop.link.book(name, stop.booking)
            self._index.expect(stop.link, stop.hints)
            if flight.legs:
                flight.legs[-1].next = leg
            flight.legs.append(leg)
        self._submit(flight.legs[0], None)

    def _submit(self, leg: Leg, before: Leg | None) -> None:
        flight = leg.flight
        order = Submit(
            leg=leg.id,
            request_id=flight.request.log_id,
            work=flight.work,
            stages=leg.stages,
            key=flight.key,
            source=before.link.source(before.id) if before else None,
            hands_off=leg.next is not None,
            cached=leg.stop.cached,
            patience=leg.stop.patience if flight.attempts <= CHOOSY_ATTEMPTS else None,
            gap=leg.stop.gap,
        )
        leg.link.legs[leg.id] = self.order(leg.link, order)
        leg.source_done = self.now

    def on_events(self, link: Link, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, CacheChanged):
                self._index.report(link, event.added, event.evicted)
            elif event.leg in link.legs:  # otherwise its attempt is over
                self._on_event(self._legs[event.leg], event)

    def _on_event(self, leg: Leg, event: LegEvent) -> None:
        flight, link, timing = leg.flight, leg.link, self._timing_of(leg.flight)
        match event:
            case Output():
                self._on_output(leg, event)
            case Started():
                timing.enter(flight, event.stage, self.now)
                if not flight.output:
                    flight.request.cached_tokens = event.cached_tokens
            case Offered() if leg.next:
                if Stage.PREFILL not in leg.stages:
                    timing.enter(flight, None, self.now)
                self._submit(leg.next, leg)
            case Received():
                self._chooser.trust(self._before(leg).link, link)
                if not self._before(leg).stages:
                    self._chooser.time_loan(event.size, self.now - leg.source_done)
                timing.handoff(self._before(leg), leg, event, self.now)
            case Checkpoint() if event.steps > flight.checkpoint_steps:
                flight.checkpoint, flight.checkpoint_steps = event.state, event.steps
                flight.fingerprint = link.payload.fingerprint
                flight.clear_record()
                timing.progress(flight, self.now)
            case Done():
                self._close(leg)
            case Returned():
                self._on_return(leg, event)

    def _on_output(self, leg: Leg, output: Output) -> None:
        flight, result = leg.flight, output.result
        flight.fingerprint = leg.link.payload.fingerprint
        if isinstance(result, Token):
            if output.position == len(flight.output):
                self._on_token(leg, result)
        elif isinstance(result, PromptScores):
            flight.scored = True
            flight.request.deliver(result)
        elif isinstance(result, Preview):
            if result.index >= flight.previews:  # a resumed image passes its last preview again
                flight.previews = result.index + 1
                flight.request.deliver(result)
        else:
            self._timing_of(flight).progress(flight, self.now)
            flight.request.deliver(result)
            self.end(flight, End(Outcome.STOP))

    def _on_token(self, leg: Leg, token: Token) -> None:
        flight, work, timing = leg.flight, leg.flight.work, self._timing_of(leg.flight)
        assert isinstance(work, TextWork)
        flight.output.append(token.id)
        timing.token(flight, self.now)
        flight.request.deliver(token)
        if (stop := token.id in work.stop_tokens) or len(flight.output) == work.max_tokens:
            if not leg.next:
                self._close(leg)  # its rank has seen the end too, and needs no `Cancel`
            return self.end(flight, End(Outcome.STOP if stop else Outcome.LENGTH))
        if flight.stage is Stage.PREFILL:
            timing.enter(flight, Stage.DECODE, self.now)
        if leg.next:
            leg.next.source_done = self.now
            self.order(leg.next.link, Continue(leg.next.id, token.id))
        if flight.setbacks and len(flight.output) >= flight.output_at_setback + CLEARING_TOKENS:
            flight.clear_record()

    def _on_return(self, leg: Leg, event: Returned) -> None:
        flight = leg.flight
        self._close(leg)
        if event.reason is Reason.INVALID:
            return self.end(flight, End(Outcome.INVALID, event.message))
        if event.reason is Reason.HANDOFF:
            self._chooser.shun(self._before(leg).link, leg.link)
        if event.reason in (Reason.HANDOFF, Reason.ERROR):
            rank = leg.link.payload.rank_id
            extra = {"request_id": flight.request.log_id}
            log.warning("%s on rank %s: %r", event.reason, rank, event.message, extra=extra)
            flight.set_back(strike=event.reason is Reason.ERROR)
        self._retry(leg, event.reason, event.message)

    def on_loss(self, link: Link, loss: Loss) -> None:
        for leg_id, dispatch in list(link.legs.items()):
            if (leg := self._legs.get(leg_id)) is None:
                continue  # a second leg of an attempt that has just been given up
            if dispatch and loss is not Loss.REMOVED:
                # A rank that froze before it heard of a leg did not freeze because of it.
                heard = loss is Loss.CRASH or (loss is Loss.SILENCE and dispatch <= link.acknowledged)
                leg.flight.set_back(strike=heard)
            self._retry(leg, loss, f"rank {link.payload.rank_id} was lost ({loss})")
        self._chooser.forget(link)

    def _retry(self, leg: Leg, cause: str, detail: str) -> None:
        flight = leg.flight
        if flight.hopeless:
            message = f"The request was given up after {flight.setbacks} attempts failed in a row. The last: {detail}"
            return self.end(flight, End(Outcome.FAILED, message))
        self._timing_of(flight).retry(leg, cause, self.now)
        self._cancel(flight)
        flight.rewind(self.now)
        self._requeue(flight)

    def end(self, flight: Flight, end: End, *, quietly: bool = False) -> None:
        self._cancel(flight)
        self._forget(flight)
        self._timing_of(flight).end(flight, end.outcome, self.now)
        self.on_end(flight, end.outcome, self.now)
        if not quietly:
            flight.request.deliver(end)

    def _cancel(self, flight: Flight) -> None:
        for leg in reversed(flight.legs):  # pullers first, so that none takes its sender's end for a fault
            if leg.link.legs.get(leg.id):
                self.order(leg.link, Cancel(leg.id))
            self._close(leg)
        flight.legs = []

    def _close(self, leg: Leg) -> None:
        if self._legs.pop(leg.id, None):
            del leg.link.legs[leg.id]
            leg.link.unbook(leg.id)
            self._index.unexpect(leg.link, leg.stop.hints)

    @staticmethod
    def _before(leg: Leg) -> Leg:
        return next(other for other in leg.flight.legs if other.next is leg)
