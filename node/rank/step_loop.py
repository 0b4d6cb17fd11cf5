"""A rank's step loop: schedule, launch, collect. It sleeps when there is nothing to run."""

import logging
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from node.kernels.device import recover
from node.rank.core import RankCore
from node.rank.locked_core import LockedCore
from node.scheduling.runner import Runner

log = logging.getLogger("baton.rank")


class _Launched(NamedTuple):
    step: Any
    collect: Callable[[], list[Any]]
    launched_at: float
    launch_seconds: float


class StepLoop:
    """One loop for every back end. Results reach the scheduler in the order in which it scheduled the steps.

    A CPU collects each step before it schedules the next. A GPU keeps two in flight (overlap scheduling), so the host
    prepares one step while the device runs the other. A pipeline keeps one in flight for each of its stages.
    """

    def __init__(self, locked: LockedCore, runner: Runner) -> None:
        self._locked = locked
        self._runner = runner
        self._in_flight: deque[_Launched] = deque()
        self._device_free_at = 0.0

    def run(self) -> NoReturn:
        """Raises if the device is lost. The rank then exits, and the engine starts another."""
        held = False  # the scheduler needed the last step's results first
        while True:
            if step := self._schedule():
                self._launch(step, held)
                self._collect(leave=self._runner.max_in_flight - 1)
                held = False
            elif held := bool(self._in_flight):
                self._collect(leave=len(self._in_flight) - 1)
            else:
                self._locked.changed.wait()

    def _schedule(self) -> Any:
        self._locked.changed.clear()
        with self._locked.acquire(wake=False) as (core, now):
            step = core.scheduler.schedule()
            self._restart_watchdog(core, now)
            ended, core.scheduler.to_release = core.scheduler.to_release, []
        for task in ended:
            self._runner.release(task)
        return step

    def _launch(self, step: Any, held: bool) -> None:
        if self._in_flight and not self._runner.overlaps(step):
            self._collect(leave=0)
        # The device has stood idle for a step that was held back, and that is part of the step's cost.
        launched_at = self._device_free_at if held else time.perf_counter()
        try:
            collect = self._runner.launch(step)
            self._in_flight.append(_Launched(step, collect, launched_at, time.perf_counter() - launched_at))
        except Exception as failure:
            self._collect(leave=0)
            self._fail(step, failure)

    def _collect(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            step, collect, launched_at, launch_seconds = self._in_flight.popleft()
            began = max(launched_at, self._device_free_at)  # time spent behind the previous step is not its own
            try:
                results = collect()
            except Exception as failure:
                self._fail(step, failure)
                continue
            finally:
                self._device_free_at = time.perf_counter()
            # If the previous step ended unseen during a long launch, `began` is too late.
            seconds = max(self._device_free_at - began, launch_seconds)
            with self._locked.acquire(wake=False) as (core, now):
                core.scheduler.complete(step, results, seconds)
                self._restart_watchdog(core, now)

    def _fail(self, step: Any, failure: Exception) -> None:
        """A step raised, say for lack of memory. Its requests go back to their routers, and the rank goes on."""
        log.error("a step of %d requests failed", len(step.rows), exc_info=failure)
        traceback.clear_frames(failure.__traceback__)  # the frames hold the step's tensors
        recover()
        with self._locked.acquire(wake=False) as (core, now):
            core.scheduler.fail(step, f"{type(failure).__name__}: {failure}"[:300])
            self._restart_watchdog(core, now)

    def _restart_watchdog(self, core: RankCore, now: float) -> None:
        """Under the same lock as each change to the steps in flight, since the watchdog compares the two."""
        self._locked.step_began = now if core.scheduler.in_flight else None
