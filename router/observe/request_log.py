"""What becomes of a request's timeline: a log line, spans, and a row of the status page."""

import logging
import time
from collections import deque
from collections.abc import Callable
from itertools import islice

from msgspec import structs

from adapter.work import TextWork
from router.dispatch.request_state import RequestState
from router.dispatch.timeline import RECOVERY, Record
from router.request import Origin, Outcome
from router.runtime import RouterRuntime
from router.tenant import DEFAULT

log = logging.getLogger("baton.router")

RECENT = 60
RUNNING = 20
TROUBLED = 20


class RequestLog:
    def __init__(self, runtime: RouterRuntime, trace: Callable[[Record, Origin], None] | None) -> None:
        self._runtime, self._trace = runtime, trace
        self._recent: deque[Record] = deque(maxlen=RECENT)
        self._troubled: deque[Record] = deque(maxlen=TROUBLED)  # failed or recovered; kept longer than `_recent`
        runtime.dispatcher.tracker.on_end = self._add

    def records(self) -> list[Record]:
        newest = reversed(self._runtime.dispatcher.request_states.values())
        running = islice((state for state in newest if not state.is_preview), RUNNING)
        ended = {record.id: record for record in (*self._troubled, *self._recent)}
        return [*ended.values(), *(self._record(state, "running", self._runtime.clock()) for state in running)]

    def _add(self, state: RequestState, outcome: Outcome, now: float) -> None:
        record = self._record(state, str(outcome), now)
        if not state.is_preview:
            self._recent.append(record)
            if outcome.is_error or any(part.name == RECOVERY for part in record.parts):
                self._troubled.append(record)
        level = logging.WARNING if outcome.is_error else logging.INFO
        if log.isEnabledFor(level):
            log.log(level, _summary(record), extra={"request_id": record.request_id, "fields": structs.asdict(record)})
        if self._trace:
            self._trace(record, state.request.origin)

    @staticmethod
    def _record(state: RequestState, outcome: str, now: float) -> Record:
        request, timeline = state.request, state.timeline
        prompt = len(request.work.prompt) if isinstance(request.work, TextWork) else None
        age = timeline.age(now)
        return Record(
            id=request.id,
            request_id=request.log_id,
            tenant=request.origin.tenant.name,
            priority=request.priority,
            model=request.model.base,
            outcome=outcome,
            arrived=round(time.time() - age, 6),
            seconds=age,
            first_token_seconds=timeline.first_token,
            prompt_tokens=prompt,
            cached_tokens=prompt and request.cached_tokens,
            output_tokens=prompt and len(state.output),
            attempts=state.attempts,
            route={str(stage): rank for stage, rank in request.route.items()},
            parts=timeline.parts,
            lora=request.model.name if request.lora else None,
        )


def _summary(record: Record) -> str:
    tokens = ""
    if record.prompt_tokens:
        tokens = f", {record.prompt_tokens} tokens in ({record.cached_tokens} cached) and {record.output_tokens} out"
    parts = ", ".join(
        f"{part.name} {(part.end or 0) - part.start:.3f}"
        + (f" ({detail})" if (detail := part.cause or part.transport or part.rank) else "")
        for part in record.parts
    )
    tenant = "" if record.tenant == DEFAULT else f" for {record.tenant}"
    return f"{record.lora or record.model}{tenant}: {record.outcome} after {record.seconds:.3f} s{tokens}: {parts}"
