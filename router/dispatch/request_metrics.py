"""Turns what happens to a request into the router's metrics, and into the request's timeline."""

from collections import Counter

from adapter.card import kind_of
from adapter.messages import Reason, Received
from adapter.roles import Stage
from adapter.work import ImageWork, TextWork
from metrics.router import RouterMetrics
from router.dispatch.request_state import RemoteTask, RequestState
from router.dispatch.timeline import QUEUE, RECOVERY
from router.ranks.state import Loss
from router.request import Outcome
from router.tenant import Tenant


class RequestMetrics:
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

    def enter(self, state: RequestState, stage: Stage | None, now: float) -> None:
        state.timeline.turn(str(stage) if stage else QUEUE, now, state.request.route.get(stage) if stage else None)
        self._observe_stage(state, stage, now)

    def _observe_stage(self, state: RequestState, stage: Stage | None, now: float) -> None:
        if state.stage:
            self._metrics.stage_time.labels(self._model, state.stage).observe(now - state.stage_began)
        elif stage and not state.started and not state.is_preview:
            state.started = True
            self._metrics.queue_time.labels(self._model).observe(now - state.arrived)
        state.stage, state.stage_began = stage, now

    def token(self, state: RequestState, now: float) -> None:
        self._tokens.inc()
        if len(state.output) == 1:
            state.timeline.first_token = state.timeline.age(now)
            self._metrics.first_token.labels(self._model).observe(now - state.arrived)
        else:
            self._gap.observe(now - state.last_result)
        self.progress(state, now)

    def progress(self, state: RequestState, now: float) -> None:
        if state.recovering:
            state.recovering = False
            self._metrics.recovery_time.labels(self._model).observe(now - state.last_result)
        state.last_result = now

    def checkpoint(self, state: RequestState, size: int, now: float) -> None:
        self._metrics.checkpoint_bytes.labels(self._model).inc(size)
        self.progress(state, now)

    def handoff(self, before: RemoteTask, task: RemoteTask, received: Received, now: float) -> None:
        size, transport = received.size, received.transport
        source, rank = before.rank.payload.rank_id, task.rank.payload.rank_id
        task.request_state.timeline.hand_off(task.source_ready_at, now, source, rank, transport, size)
        self.handed[task.stages[0], transport] += size
        self._metrics.handoff_bytes.labels(self._model, transport).inc(size)
        self._metrics.handoff_time.labels(self._model, transport).observe(now - task.source_ready_at)

    def retry(self, task: RemoteTask, cause: str, now: float) -> None:
        if cause == Reason.REFUSED:  # the rank was full, and nothing went wrong
            task.request_state.timeline.turn(QUEUE, now)
        else:
            task.request_state.timeline.turn(RECOVERY, now, task.rank.payload.rank_id, str(cause))
        self._metrics.retries.labels(self._model, cause).inc()

    def refuse(self, tenant: Tenant, outcome: Outcome, count: int) -> None:
        self._metrics.tenant_requests.labels(self._model, tenant.name, outcome).inc(count)
        self._metrics.requests.labels(self._model, outcome).inc(count)

    def end(self, state: RequestState, outcome: Outcome, now: float) -> None:
        state.timeline.close(now)
        self._observe_stage(state, None, now)
        if state.is_preview:  # it is a part of its image's request
            return
        self._metrics.requests.labels(self._model, outcome).inc()
        tenant = state.request.origin.tenant.name
        self._metrics.tenant_requests.labels(self._model, tenant, outcome).inc()
        if outcome in (Outcome.STOP, Outcome.LENGTH):
            self._metrics.end_to_end.labels(self._model).observe(now - state.arrived)
        if isinstance(work := state.request.work, TextWork) and state.started:
            self._metrics.prompt_tokens.labels(self._model).inc(len(work.prompt))
            self._metrics.cached_tokens.labels(self._model).inc(state.request.cached_tokens)
            used = {"prompt": len(work.prompt), "cached": state.request.cached_tokens, "output": len(state.output)}
            for kind, tokens in used.items():
                self._metrics.tenant_tokens.labels(self._model, tenant, kind).inc(tokens)
        elif state.started:
            kind = kind_of(state.request.model.card)
            self._metrics.tenant_tokens.labels(self._model, tenant, kind).inc(state.request.tokens)
            if isinstance(work, ImageWork) and work.clip and outcome is Outcome.STOP:
                self._metrics.video_frames.labels(self._model).inc(work.clip.frames)
