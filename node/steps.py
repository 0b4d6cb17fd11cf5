"""A rank's step loop: plan, run, report. It sleeps when there is nothing to plan."""

import logging
import time
from typing import NoReturn

from node.hub import Hub, Runner

log = logging.getLogger("baton.rank")


def run_steps(hub: Hub, runner: Runner) -> NoReturn:
    step, results, error, seconds = None, [], "", 0.0
    while True:
        hub.changed.clear()
        with hub.turn(wake=False) as (core, now):
            scheduler = core.scheduler
            if step and error:
                scheduler.fail(step, error)
            elif step:
                scheduler.complete(step, results, seconds)
            step = scheduler.plan()
            hub.step_began = now if step else None
            released, scheduler.to_release = scheduler.to_release, []
        for leg in released:
            runner.release(leg)
        if step is None:
            hub.changed.wait()
            continue
        began = time.perf_counter()
        try:
            results, error = runner.run(step), ""
        except Exception as failure:  # out of memory, say: the batch fails, and the rank goes on
            log.exception("a step of %d requests failed", len(step.rows))
            error = f"{type(failure).__name__}: {failure}"[:300]
        seconds = time.perf_counter() - began
