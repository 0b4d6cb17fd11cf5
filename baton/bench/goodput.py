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
    """0 if none does. It bisects, so it takes a rate that fails to rule out all higher ones."""
    passing, failing = -1, len(rates)
    while failing - passing > 1:
        middle = (passing + failing + 1) // 2  # rounded up, since a higher rate takes less time to try
        if await passes(rates[middle]):
            passing = middle
        else:
            failing = middle
    return rates[passing] if passing >= 0 else 0.0


async def goodput(client: Client, plan: Plan, rng: Random) -> Run:
    limits, spare = plan.limits or Limits(), plan.requests // 10
    everything: list[Outcome] = []
    trials: list[Trial] = []

    def missed(outcomes: list[Outcome]) -> int:
        now = perf_counter()
        return sum(limits.missed(outcome, now) for outcome in outcomes)

    async def passes(rate: float) -> bool:
        timetable = poisson(rate, plan.requests, plan.pattern, rng)
        outcomes = await open_loop(client, timetable, cut_idle=True, hopeless=lambda so_far: missed(so_far) > spare)
        ended = [outcome for outcome in outcomes if outcome.end or outcome.error]
        met = len(ended) - missed(ended)
        trials.append(Trial(rate, plan.requests, met, missed(outcomes), passed=met >= plan.requests - spare))
        everything.extend(outcomes)
        if len(ended) < len(outcomes):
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
