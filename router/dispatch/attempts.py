"""Carries each attempt from rank to rank, delivers its results, and retries the request if it fails."""

import logging
import random
from collections.abc import Callable

from msgspec import structs

from adapter.messages import (
    CacheChanged,
    Cancel,
    Checkpoint,
    Command,
    Continue,
    Done,
    Event,
    Offered,
    Order,
    Output,
    Reason,
    Received,
    Returned,
    Started,
    Submit,
    TaskEvent,
)
from adapter.results import Preview, Progress, PromptScores, Token
from adapter.roles import Stage
from adapter.work import ImageWork, TextWork
from metrics.router import RouterMetrics
from router.dispatch.request_metrics import RequestMetrics
from router.dispatch.request_state import PROGRESS_TOKENS, REFUSABLE_ATTEMPTS, RemoteTask, RequestState
from router.placement.route import Placer, Route
from router.ranks.prefix_index import PrefixIndex
from router.ranks.state import Loss, RankState
from router.request import End, Outcome

log = logging.getLogger("baton.router")


class AttemptTracker:
    """An attempt is one try of a request on one route. It stops when the request ends, or is requeued for another."""

    def __init__(
        self,
        index: PrefixIndex,
        placer: Placer,
        metrics: RouterMetrics,
        rng: random.Random,
        requeue: Callable[[RequestState, bool], None],
        forget: Callable[[RequestState], None],
    ) -> None:
        self.now = 0.0
        self.on_end: Callable[[RequestState, Outcome, float], None] = lambda state, outcome, now: None
        self._index, self._placer, self._metrics, self._rng = index, placer, metrics, rng
        self._requeue, self._forget = requeue, forget
        self._name = rng.randbytes(4).hex()
        self._attempts = 0
        self._ordered: dict[RankState, None] = {}  # the ranks that have orders to send
        self._tasks: dict[str, RemoteTask] = {}  # by id; those that are planned or running
        self._model_metrics: dict[str, RequestMetrics] = {}

    def metrics_of(self, model: str) -> RequestMetrics:
        if model not in self._model_metrics:
            self._model_metrics[model] = RequestMetrics(self._metrics, model)
        return self._model_metrics[model]

    def _metrics_for(self, state: RequestState) -> RequestMetrics:
        return self.metrics_of(state.request.model.base)

    def order(self, rank: RankState, order: Order) -> int:
        self._ordered[rank] = None
        return rank.order(order)

    def dispatches(self) -> list[tuple[str, Command]]:
        """The orders since the last call, by address."""
        ordered, self._ordered = self._ordered, {}
        return [(rank.address, dispatch) for rank in ordered for dispatch in rank.dispatches()]

    def launch(self, state: RequestState, route: Route) -> None:
        """Reserves the whole route and submits its first task. Each later task follows the previous one's `Offered`."""
        self._attempts += 1
        self._placer.took(state.request.model.base, route)
        state.attempts += 1
        state.key = self._rng.randbytes(16)
        state.request.route = {stage: hop.rank.payload.rank_id for hop in route.hops for stage in hop.stages}
        for number, hop in enumerate(route.hops):
            name = f"{self._name}.{self._attempts}.{number}"
            task = self._tasks[name] = RemoteTask(name, state, hop.rank, hop.stages, hop)
            hop.rank.tasks[name] = 0
            hop.rank.reserve(name, hop.reservation)
            self._index.expect(hop.rank, hop.hints)
            if state.tasks:
                state.tasks[-1].next = task
            state.tasks.append(task)
        self._submit(state.tasks[0], None)

    def _submit(self, task: RemoteTask, previous: RemoteTask | None) -> None:
        state, work = task.request_state, task.work
        if isinstance(work, ImageWork) and Stage.DENOISE not in task.stages:
            work = structs.replace(work, checkpoint=None)  # a video's is tens of megabytes
        order = Submit(
            task=task.id,
            request_id=state.request.log_id,
            work=work,
            stages=task.stages,
            key=state.key,
            source=previous.rank.source(previous.id) if previous else None,
            hands_off=task.next is not None,
            priority=state.request.priority,
            cached=task.hop.cached,
            max_backlog=task.hop.max_backlog if state.attempts <= REFUSABLE_ATTEMPTS else None,
            max_step_seconds=task.hop.max_step_seconds,
            tenant=state.request.origin.tenant.name,
            scores_in_parts=isinstance(state.work, TextWork) and state.work.prompt_logprobs is not None,
            pulls_pictures=bool(previous and previous.hop.pictures),
        )
        task.rank.tasks[task.id] = self.order(task.rank, order)
        task.source_ready_at = self.now

    def on_events(self, rank: RankState, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, CacheChanged):
                self._index.report(rank, event)
            elif event.task not in rank.tasks:
                continue  # its attempt is over
            elif isinstance(event, Output):
                self._on_output(self._tasks[event.task], event)
            else:
                self._on_event(self._tasks[event.task], event)

    def _on_event(self, task: RemoteTask, event: TaskEvent) -> None:
        state, rank, metrics = task.request_state, task.rank, self._metrics_for(task.request_state)
        match event:
            case Started():
                if event.stage not in state.request.route:  # a rank that prefills has had to encode a picture
                    state.request.route = {event.stage: rank.payload.rank_id} | state.request.route
                metrics.enter(state, event.stage, self.now)
                if not state.output:
                    state.request.cached_tokens = event.cached_tokens
            case Offered() if task.next:
                if Stage.PREFILL not in task.stages:
                    metrics.enter(state, None, self.now)
                self._submit(task.next, task)
            case Received():
                self._placer.end_backoff(self._previous(task).rank, rank)
                metrics.handoff(self._previous(task), task, event, self.now)
            case Checkpoint() if event.steps > state.checkpoint_steps:
                state.request.checkpoint, state.checkpoint_steps = event.state, event.steps
                state.answered_by(rank.payload)
                state.clear_failures()
                metrics.checkpoint(state, len(event.state), self.now)
            case Done():
                self._close(task)
            case Returned():
                self._on_return(task, event)

    def _on_output(self, task: RemoteTask, output: Output) -> None:
        state, result = task.request_state, output.result
        state.answered_by(task.rank.payload)
        if isinstance(result, Token):
            if output.position == len(state.output):
                self._on_token(task, result)
        elif isinstance(result, PromptScores):
            state.scores += result.scores
            if not result.more:
                state.request.deliver(PromptScores(state.scores))
                state.scored, state.scores = True, []
        elif isinstance(result, Preview):
            if result.index >= state.previews:  # a resumed image makes its last preview again
                state.previews = result.index + 1
                state.request.deliver(result)
        elif isinstance(result, Progress):
            state.request.deliver(result)
        else:
            self._metrics_for(state).progress(state, self.now)
            state.request.deliver(result)
            self.end(state, End(Outcome.STOP))

    def _on_token(self, task: RemoteTask, token: Token) -> None:
        state, work, metrics = task.request_state, task.request_state.work, self._metrics_for(task.request_state)
        assert isinstance(work, TextWork)
        state.output.append(token.id)
        state.account.charge(1)
        metrics.token(state, self.now)
        state.request.deliver(token)
        if (stopped := token.id in work.stop_tokens) or len(state.output) == work.max_tokens:
            if not task.next:
                self._close(task)  # its rank has seen the end too, and needs no `Cancel`
            return self.end(state, End(Outcome.STOP if stopped else Outcome.LENGTH))
        if state.stage is Stage.PREFILL:
            metrics.enter(state, Stage.DECODE, self.now)
        if task.next:
            task.next.source_ready_at = self.now
            self.order(task.next.rank, Continue(task.next.id, token.id))
        if state.failures and len(state.output) >= state.output_at_failure + PROGRESS_TOKENS:
            state.clear_failures()

    def _on_return(self, task: RemoteTask, event: Returned) -> None:
        state = task.request_state
        self._close(task)
        if event.reason is Reason.INVALID:
            return self.end(state, End(Outcome.INVALID, event.message))
        if event.reason is Reason.HANDOFF:
            self._placer.back_off(self._previous(task).rank, task.rank)
        if event.reason in (Reason.HANDOFF, Reason.ERROR):
            rank_id = task.rank.payload.rank_id
            extra = {"request_id": state.request.log_id}
            log.warning("%s on rank %s: %r", event.reason, rank_id, event.message, extra=extra)
            state.count_failure(strike=event.reason is Reason.ERROR)
        self._retry(task, event.reason, event.message)

    def on_loss(self, rank: RankState, loss: Loss) -> None:
        for task_id, dispatch in list(rank.tasks.items()):
            if (task := self._tasks.get(task_id)) is None:
                continue  # a second task of an attempt that has just been given up
            if dispatch and loss is not Loss.REMOVED:
                # A rank that froze before it heard of a task did not freeze because of it.
                heard = loss is Loss.CRASH or (loss is Loss.SILENCE and dispatch <= rank.acknowledged)
                task.request_state.count_failure(strike=heard)
            self._retry(task, loss, f"rank {rank.payload.rank_id} was lost ({loss})")
        self._placer.forget(rank)

    def preempt(self, state: RequestState) -> None:
        """Takes a request off its ranks, to make room for another."""
        self._retry(state.tasks[-1], Reason.PREEMPTED, "", displaced=True)

    def _retry(self, task: RemoteTask, cause: str, detail: str, *, displaced: bool = False) -> None:
        state = task.request_state
        if state.is_hopeless:
            message = f"The request was given up after {state.failures} attempts failed in a row. The last: {detail}"
            return self.end(state, End(Outcome.FAILED, message))
        self._metrics_for(state).retry(task, cause, self.now)
        self._cancel(state)
        state.rewind(self.now)
        self._requeue(state, displaced)

    def end(self, state: RequestState, end: End, *, quietly: bool = False) -> None:
        self._cancel(state)
        self._forget(state)
        self._metrics_for(state).end(state, end.outcome, self.now)
        self.on_end(state, end.outcome, self.now)
        if not quietly:
            state.request.deliver(end)

    def _cancel(self, state: RequestState) -> None:
        for task in reversed(state.tasks):  # receivers first, so that none reports its sender's end as a fault
            if task.rank.tasks.get(task.id):
                self.order(task.rank, Cancel(task.id))
            self._close(task)
        state.tasks = []

    def _close(self, task: RemoteTask) -> None:
        if self._tasks.pop(task.id, None):
            del task.rank.tasks[task.id]
            task.rank.release(task.id)
            self._index.unexpect(task.rank, task.hop.hints)

    @staticmethod
    def _previous(task: RemoteTask) -> RemoteTask:
        return next(other for other in task.request_state.tasks if other.next is task)
