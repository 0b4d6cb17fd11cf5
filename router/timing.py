"""Turns what happens to a request into the router's metrics."""

from adapter.roles import Stage
from adapter.work import TextWork
from metrics.router import RouterMetrics
from router.flight import Flight
from router.request import Outcome


class Timing:
    """For one model."""

    def __init__(self, metrics: RouterMetrics, model: str) -> None:
        self._metrics, self._model = metrics, model
        self._gap = metrics.gap.labels(model)
        self._tokens = metrics.output_tokens.labels(model)
        for outcome in Outcome:
            metrics.requests.labels(model, outcome)  # so that a rate over the first of each is right

    def enter(self, flight: Flight, stage: Stage | None, now: float) -> None:
        if flight.stage:
            self._metrics.stage_time.labels(self._model, flight.stage).observe(now - flight.stage_began)
        elif stage and not flight.started:
            flight.started = True
            self._metrics.queue_time.labels(self._model).observe(now - flight.arrived)
        flight.stage, flight.stage_began = stage, now

    def token(self, flight: Flight, now: float) -> None:
        self._tokens.inc()
        if len(flight.output) == 1:
            self._metrics.first_token.labels(self._model).observe(now - flight.arrived)
        else:
            self._gap.observe(now - flight.last_result)
        self.progress(flight, now)

    def progress(self, flight: Flight, now: float) -> None:
        if flight.recovering:
            flight.recovering = False
            self._metrics.recovery_time.labels(self._model).observe(now - flight.last_result)
        flight.last_result = now

    def handoff(self, size: int, transport: str, seconds: float) -> None:
        self._metrics.handoff_bytes.labels(self._model, transport).inc(size)
        self._metrics.handoff_time.labels(self._model, transport).observe(seconds)

    def retry(self, cause: str) -> None:
        self._metrics.retries.labels(self._model, cause).inc()

    def refuse(self, outcome: Outcome, count: int) -> None:
        self._metrics.requests.labels(self._model, outcome).inc(count)

    def end(self, flight: Flight, outcome: Outcome, now: float) -> None:
        self.enter(flight, None, now)
        self._metrics.requests.labels(self._model, outcome).inc()
        if outcome in (Outcome.STOP, Outcome.LENGTH):
            self._metrics.end_to_end.labels(self._model).observe(now - flight.arrived)
        if isinstance(work := flight.request.work, TextWork) and flight.started:
            self._metrics.prompt_tokens.labels(self._model).inc(len(work.prompt))
            self._metrics.cached_tokens.labels(self._model).inc(flight.request.cached_tokens)
