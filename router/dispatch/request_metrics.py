"""Turns what happens to a request into the router's metrics, and into the request's timeline."""

from collections import Counter

from adapter.messages import Reason, Received
from adapter.roles import Stage
from adapter.work import TextWork
from metrics.router import RouterMetrics
from router.dispatch.request_state import Flight, Leg
from router.dispatch.timeline import QUEUE, RECOVERY
from router.ranks.state import Loss
from router.request import Outcome


class Timing:
    """For one model."""

    def __init__(self, metrics: RouterMetrics, model: str) -> None:
        self._metrics, self._model = metrics, model
        self.handed: Counter[tuple[Stage, str]] = Counter()  # bytes, by the stage that pulled them and the transport
        self._gap = metrics.gap.labels(model)
        self._tokens = metrics.output_tokens.labels(model)
        for outcome in Outcome:
            metrics.requests.labels(model, outcome)  # so that a rate over the first of each is right
        for cause in {*Reason, *Loss} - {Reason.INVALID}:
            metrics.retries.labels(model, cause)

    def enter(self, flight: Flight, stage: Stage | None, now: float) -> None:
        flight.timeline.turn(str(stage) if stage else QUEUE, now, flight.request.route.get(stage) if stage else None)
        self._observe_stage(flight, stage, now)

    def _observe_stage(self, flight: Flight, stage: Stage | None, now: float) -> None:
        if flight.stage:
            self._metrics.stage_time.labels(self._model, flight.stage).observe(now - flight.stage_began)
        elif stage and not flight.started:
            flight.started = True
            self._metrics.queue_time.labels(self._model).observe(now - flight.arrived)
        flight.stage, flight.stage_began = stage, now

    def token(self, flight: Flight, now: float) -> None:
        self._tokens.inc()
        if len(flight.output) == 1:
            flight.timeline.first_token = flight.timeline.age(now)
            self._metrics.first_token.labels(self._model).observe(now - flight.arrived)
        else:
            self._gap.observe(now - flight.last_result)
        self.progress(flight, now)

    def progress(self, flight: Flight, now: float) -> None:
        if flight.recovering:
            flight.recovering = False
            self._metrics.recovery_time.labels(self._model).observe(now - flight.last_result)
        flight.last_result = now

    def handoff(self, before: Leg, leg: Leg, received: Received, now: float) -> None:
        size, transport = received.size, received.transport
        source, rank = before.link.payload.rank_id, leg.link.payload.rank_id
        leg.flight.timeline.hand_off(leg.source_done, now, source, rank, transport, size)
        self.handed[leg.stages[0], transport] += size
        self._metrics.handoff_bytes.labels(self._model, transport).inc(size)
        self._metrics.handoff_time.labels(self._model, transport).observe(now - leg.source_done)

    def retry(self, leg: Leg, cause: str, now: float) -> None:
        if cause == Reason.REFUSED:  # the rank was full, and nothing went wrong
            leg.flight.timeline.turn(QUEUE, now)
        else:
            leg.flight.timeline.turn(RECOVERY, now, leg.link.payload.rank_id, str(cause))
        self._metrics.retries.labels(self._model, cause).inc()

    def refuse(self, outcome: Outcome, count: int) -> None:
        self._metrics.requests.labels(self._model, outcome).inc(count)

    def end(self, flight: Flight, outcome: Outcome, now: float) -> None:
        flight.timeline.close(now)
        self._observe_stage(flight, None, now)
        self._metrics.requests.labels(self._model, outcome).inc()
        if outcome in (Outcome.STOP, Outcome.LENGTH):
            self._metrics.end_to_end.labels(self._model).observe(now - flight.arrived)
        if isinstance(work := flight.request.work, TextWork) and flight.started:
            self._metrics.prompt_tokens.labels(self._model).inc(len(work.prompt))
            self._metrics.cached_tokens.labels(self._model).inc(flight.request.cached_tokens)
