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
from adapter.results import Preview, PromptScores, Token
from adapter.roles import Stage
from adapter.work import TextWork
from metrics.router import RouterMetrics
from router.dispatch.request_metrics import RequestMetrics
from router.dispatch.request_state import CHOOSY_ATTEMPTS, CLEARING_TOKENS, RequestState, Task
from router.placement.route import Placer, Route
from router.ranks.prefix_index import PrefixIndex
from router.ranks.state import Loss, RankState
from router.request import End, Outcome

log = logging.getLogger("baton.router")


class AttemptTracker:
    """An attempt stops in one of two ways: its request ends, or `requeue` gets it for another."""

    def __init__(
        self,
        index: PrefixIndex,
        placer: Placer,
        metrics: RouterMetrics,
        rng: random.Random,
        requeue: Callable[[RequestState], None],
        forget: Callable[[RequestState], None],
    ) -> None:
        self.now = 0.0
        self.ordered: dict[RankState, None] = {}  # the links that have orders to send
        self.on_end: Callable[[RequestState, Outcome, float], None] = lambda state, outcome, now: None
        self._index, self._placer, self._metrics, self._rng = index, placer, metrics, rng
        self._requeue, self._forget = requeue, forget
        self._name = rng.randbytes(4).hex()
        self._attempts = 0
        self._tasks: dict[str, Task] = {}  # by id; those that are planned or running
        self._model_metrics: dict[str, RequestMetrics] = {}

    def metrics_of(self, model: str) -> RequestMetrics:
        if model not in self._model_metrics:
            self._model_metrics[model] = RequestMetrics(self._metrics, model)
        return self._model_metrics[model]

    def _metrics_for(self, state: RequestState) -> RequestMetrics:
        return self.metrics_of(state.request.model.name)

    def order(self, rank: RankState, order: Order) -> int:
        self.ordered[rank] = None
        return rank.order(order)

    def launch(self, state: RequestState, route: Route) -> None:
        """Books the whole route, and submits its first task. Each further task follows when the one before offers."""
        self._attempts += 1
        state.attempts += 1
        state.key = self._rng.randbytes(16)
        state.request.route = {stage: hop.rank.payload.rank_id for hop in route.hops for stage in hop.stages}
        for number, hop in enumerate(route.hops):
            name = f"{self._name}.{self._attempts}.{number}"
            task = self._tasks[name] = Task(name, state, hop.rank, hop.stages, hop)
            hop.rank.tasks[name] = 0
            hop.rank.reserve(name, hop.reservation)
            self._index.expect(hop.rank, hop.hints)
            if state.tasks:
                state.tasks[-1].next = task
            state.tasks.append(task)
        self._submit(state.tasks[0], None)

    def _submit(self, task: Task, before: Task | None) -> None:
        state = task.request_state
        order = Submit(
            task=task.id,
            request_id=state.request.log_id,
            work=state.work,
            stages=task.stages,
            key=state.key,
            source=before.rank.source(before.id) if before else None,
            hands_off=task.next is not None,
            priority=state.request.priority,
            cached=task.hop.cached,
            max_backlog=task.hop.max_backlog if state.attempts <= CHOOSY_ATTEMPTS else None,
            max_step_seconds=task.hop.max_step_seconds,
        )
        task.rank.tasks[task.id] = self.order(task.rank, order)
        task.source_done = self.now

    def on_events(self, rank: RankState, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, CacheChanged):
                self._index.report(rank, event)
            elif event.task in rank.tasks:  # otherwise its attempt is over
                self._on_event(self._tasks[event.task], event)

    def _on_event(self, task: Task, event: TaskEvent) -> None:
        state, rank, metrics = task.request_state, task.rank, self._metrics_for(task.request_state)
        match event:
            case Output():
                self._on_output(task, event)
            case Started():
                metrics.enter(state, event.stage, self.now)
                if not state.output:
                    state.request.cached_tokens = event.cached_tokens
            case Offered() if task.next:
                if Stage.PREFILL not in task.stages:
                    metrics.enter(state, None, self.now)
                self._submit(task.next, task)
            case Received():
                self._placer.end_backoff(self._before(task).rank, rank)
                if not self._before(task).stages:
                    self._placer.time_prefix_pull(event.size, self.now - task.source_done)
                metrics.handoff(self._before(task), task, event, self.now)
            case Checkpoint() if event.steps > state.checkpoint_steps:
                state.checkpoint, state.checkpoint_steps = event.state, event.steps
                state.fingerprint = rank.payload.fingerprint
                state.clear_record()
                metrics.progress(state, self.now)
            case Done():
                self._close(task)
            case Returned():
                self._on_return(task, event)

    def _on_output(self, task: Task, output: Output) -> None:
        state, result = task.request_state, output.result
        state.fingerprint = task.rank.payload.fingerprint
        if isinstance(result, Token):
            if output.position == len(state.output):
                self._on_token(task, result)
        elif isinstance(result, PromptScores):
            state.scored = True
            state.request.deliver(result)
        elif isinstance(result, Preview):
            if result.index >= state.previews:  # a resumed image passes its last preview again
                state.previews = result.index + 1
                state.request.deliver(result)
        else:
            self._metrics_for(state).progress(state, self.now)
            state.request.deliver(result)
            self.end(state, End(Outcome.STOP))

    def _on_token(self, task: Task, token: Token) -> None:
        state, work, metrics = task.request_state, task.request_state.work, self._metrics_for(task.request_state)
        assert isinstance(work, TextWork)
        state.output.append(token.id)
        metrics.token(state, self.now)
        state.request.deliver(token)
        if (hop := token.id in work.stop_tokens) or len(state.output) == work.max_tokens:
            if not task.next:
                self._close(task)  # its rank has seen the end too, and needs no `Cancel`
            return self.end(state, End(Outcome.STOP if hop else Outcome.LENGTH))
        if state.stage is Stage.PREFILL:
            metrics.enter(state, Stage.DECODE, self.now)
        if task.next:
            task.next.source_done = self.now
            self.order(task.next.rank, Continue(task.next.id, token.id))
        if state.setbacks and len(state.output) >= state.output_at_setback + CLEARING_TOKENS:
            state.clear_record()

    def _on_return(self, task: Task, event: Returned) -> None:
        state = task.request_state
        self._close(task)
        if event.reason is Reason.INVALID:
            return self.end(state, End(Outcome.INVALID, event.message))
        if event.reason is Reason.HANDOFF:
            self._placer.back_off(self._before(task).rank, task.rank)
        if event.reason in (Reason.HANDOFF, Reason.ERROR):
            rank = task.rank.payload.rank_id
            extra = {"request_id": state.request.log_id}
            log.warning("%s on rank %s: %r", event.reason, rank, event.message, extra=extra)
            state.set_back(strike=event.reason is Reason.ERROR)
        self._retry(task, event.reason, event.message)

    def on_loss(self, rank: RankState, loss: Loss) -> None:
        for task_id, dispatch in list(rank.tasks.items()):
            if (task := self._tasks.get(task_id)) is None:
                continue  # a second task of an attempt that has just been given up
            if dispatch and loss is not Loss.REMOVED:
                # A rank that froze before it heard of a task did not freeze because of it.
                heard = loss is Loss.CRASH or (loss is Loss.SILENCE and dispatch <= rank.acknowledged)
                task.request_state.set_back(strike=heard)
            self._retry(task, loss, f"rank {rank.payload.rank_id} was lost ({loss})")
        self._placer.forget(rank)

    def _retry(self, task: Task, cause: str, detail: str) -> None:
        state = task.request_state
        if state.hopeless:
            message = f"The request was given up after {state.setbacks} attempts failed in a row. The last: {detail}"
            return self.end(state, End(Outcome.FAILED, message))
        self._metrics_for(state).retry(task, cause, self.now)
        self._cancel(state)
        state.rewind(self.now)
        self._requeue(state)

    def end(self, state: RequestState, end: End, *, quietly: bool = False) -> None:
        self._cancel(state)
        self._forget(state)
        self._metrics_for(state).end(state, end.outcome, self.now)
        self.on_end(state, end.outcome, self.now)
        if not quietly:
            state.request.deliver(end)

    def _cancel(self, state: RequestState) -> None:
        for task in reversed(state.tasks):  # pullers first, so that none takes its sender's end for a fault
            if task.rank.tasks.get(task.id):
                self.order(task.rank, Cancel(task.id))
            self._close(task)
        state.tasks = []

    def _close(self, task: Task) -> None:
        if self._tasks.pop(task.id, None):
            del task.rank.tasks[task.id]
            task.rank.release(task.id)
            self._index.unexpect(task.rank, task.hop.hints)

    @staticmethod
    def _before(task: Task) -> Task:
        return next(other for other in task.request_state.tasks if other.next is task)
