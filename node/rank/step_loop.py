"""A rank's step loop: plan, run, report. It sleeps when there is nothing to plan."""

import logging
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from node.kernels.device import recover
from node.rank.locked_core import LockedCore, QueuingRunner, Runner
from node.scheduling.scheduler import Scheduler

log = logging.getLogger("baton.rank")


class _Outcome(NamedTuple):
    step: Any
    results: list[Any]
    seconds: float
    error: str = ""

    def report(self, scheduler: Scheduler[Any, Any, Any]) -> None:
        if self.error:
            scheduler.fail(self.step, self.error)
        else:
            scheduler.complete(self.step, self.results, self.seconds)


class _Launched(NamedTuple):
    step: Any
    collect: Callable[[], list[Any]]
    began: float


def run_steps(locked: LockedCore, runner: Runner) -> NoReturn:
    """It raises if the device is lost. The rank then exits, and the engine starts another."""
    if isinstance(runner, QueuingRunner) and runner.looks_ahead:
        _run_ahead(locked, runner)
    outcome = None
    while True:
        step, outcome = _plan(locked, runner, outcome), None
        if step is None:
            locked.changed.wait()
            continue
        began = time.perf_counter()
        try:
            outcome = _Outcome(step, runner.run(step), time.perf_counter() - began)
        except Exception as failure:
            outcome = _failed(step, failure)


def _run_ahead(locked: LockedCore, runner: QueuingRunner) -> NoReturn:
    """Plans and launches a step while the one before it runs. The scheduler gets outcomes in the order it planned."""
    running: _Launched | None = None
    outcome, free_since = None, 0.0

    def collect(launched: _Launched) -> _Outcome:
        nonlocal free_since
        began = max(launched.began, free_since)  # the time that it spent in the queue is not its own
        try:
            return _Outcome(launched.step, launched.collect(), time.perf_counter() - began)
        except Exception as failure:
            return _failed(launched.step, failure)
        finally:
            free_since = time.perf_counter()

    def report(outcome: _Outcome) -> None:
        with locked.turn(wake=False) as (core, _):
            outcome.report(core.scheduler)

    while True:
        step, outcome = _plan(locked, runner, outcome, busy=running is not None), None
        ahead, running = running, None
        if step is None:
            if ahead:
                outcome = collect(ahead)
            else:
                locked.changed.wait()
            continue
        if ahead and not runner.overlaps(step):
            report(collect(ahead))
            ahead = None
        began = time.perf_counter()
        try:
            running = _Launched(step, runner.launch(step), began)
        except Exception as failure:
            outcome = _failed(step, failure)
        if ahead and outcome:
            report(collect(ahead))
        elif ahead:
            outcome = collect(ahead)


def _plan(locked: LockedCore, runner: Runner, outcome: _Outcome | None, *, busy: bool = False) -> Any:
    locked.changed.clear()
    with locked.turn(wake=False) as (core, now):
        scheduler = core.scheduler
        if outcome:
            outcome.report(scheduler)
        step = scheduler.plan()
        locked.step_began = now if step or busy else None
        released, scheduler.to_release = scheduler.to_release, []
    for task in released:
        runner.release(task)
    return step


def _failed(step: Any, failure: Exception) -> _Outcome:
    """Out of memory, say: the batch fails, and the rank goes on."""
    log.error("a step of %d requests failed", len(step.rows), exc_info=failure)
    traceback.clear_frames(failure.__traceback__)  # they hold the step's tensors
    recover()
    return _Outcome(step, [], 0.0, f"{type(failure).__name__}: {failure}"[:300])
