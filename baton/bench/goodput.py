"""Finds the highest Poisson rate at which 90% of requests meet the limits."""

import math
from collections.abc import Awaitable, Callable, Sequence
from random import Random
from time import perf_counter

from baton.bench.arrivals import open_loop, poisson, settle
from baton.bench.calls import Limits, Outcome
from baton.bench.client import Client
from baton.bench.plan import Plan
from baton.bench.results import Run, Trial, tally


def ladder(low: float, high: float, step: float) -> tuple[float, ...]:
    """Rates from `low` to `high`, each at most `step` times the one before."""
    steps = math.ceil(math.log(high / low, step) - 1e-9)
    return (*(low * (high / low) ** (index / steps) for index in range(steps)), high)


async def highest_passing(rates: Sequence[float], passes: Callable[[float], Awaitable[bool]]) -> float:
    """The highest rate that passes, or 0. The bisection assumes that every rate above a failing one fails too."""
    passing, failing = -1, len(rates)
    while failing - passing > 1:
        middle = (passing + failing + 1) // 2  # rounded up, since a higher rate takes less time to try
        if await passes(rates[middle]):
            passing = middle
        else:
            failing = middle
    return rates[passing] if passing >= 0 else 0.0


async def goodput(client: Client, plan: Plan, rng: Random) -> Run:
    limits, allowed_misses = plan.limits or Limits(), plan.requests // 10
    everything: list[Outcome] = []
    trials: list[Trial] = []

    async def passes(rate: float) -> bool:
        verdicts: dict[int, bool] = {}  # whether each call missed, once final, so that its gaps are not rescanned

        def missed(outcomes: list[Outcome]) -> int:
            now = perf_counter()
            for index, outcome in enumerate(outcomes):
                if index not in verdicts and ((miss := limits.missed(outcome, now)) or outcome.end):
                    verdicts[index] = miss
            return sum(verdicts.values())

        timetable = poisson(rate, plan.requests, plan.pattern, rng)
        outcomes = await open_loop(client, timetable, cut_idle=True, give_up=lambda made: missed(made) > allowed_misses)
        misses = missed(outcomes)
        trials.append(Trial(rate, plan.requests, len(verdicts) - misses, misses, passed=misses <= allowed_misses))
        everything.extend(outcomes)
        if not all(outcome.end or outcome.error for outcome in outcomes):
            await settle(client, plan.pause)
        return trials[-1].passed

    best = await highest_passing(plan.rates, passes)
    run = tally(everything)
    run.figures["goodput_per_s"], run.trials = best, trials
    if best == plan.rates[-1]:
        run.notes.append(f"The highest rate, {best:g}/s, passed, so goodput may be higher. Raise --max-rate.")
    elif not best:
        run.notes.append(f"The lowest rate, {plan.rates[0]:g}/s, failed. Lower --min-rate, or loosen the limits.")
    return run
