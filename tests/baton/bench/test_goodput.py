import asyncio
from itertools import pairwise
from random import Random
from time import perf_counter

import pytest

from baton.bench.calls import Limits
from baton.bench.goodput import goodput, highest_passing, ladder
from baton.bench.plan import Plan

RATES = ladder(0.125, 32, 1.1)


def test_ladder_spans_the_bracket_in_small_steps():
    assert (RATES[0], RATES[-1]) == (0.125, 32)
    assert all(1 < higher / lower <= 1.1 for lower, higher in pairwise(RATES))
    assert ladder(2, 2, 1.1) == (2,)


@pytest.mark.parametrize("capacity", [0.1, 0.125, 0.7, 3, 31, 99])
def test_search_finds_the_highest_passing_rate_in_six_trials(capacity):
    tried = []

    async def passes(rate):
        tried.append(rate)
        return rate <= capacity

    assert asyncio.run(highest_passing(RATES, passes)) == max((rate for rate in RATES if rate <= capacity), default=0)
    assert len(tried) <= 6


class Stuttering:
    """A client whose first few calls have a gap of an hour. If `hangs`, the later ones never end."""

    def __init__(self, stutters, hangs=False):
        self.stutters, self.hangs, self.calls = stutters, hangs, 0

    async def make(self, outcome):
        self.calls += 1
        stutters = self.calls <= self.stutters
        if self.hangs and not stutters and outcome.call.tokens == 64:
            await asyncio.Event().wait()
        outcome.times.extend([outcome.start, outcome.start + 3600 * stutters])
        outcome.end = perf_counter()
        return outcome


def search(client):
    return asyncio.run(goodput(client, Plan(requests=20, rates=(1000,), limits=Limits(gap=1), pause=0), Random()))


def test_rate_passes_with_exactly_nine_in_ten_within_the_limits():
    run = search(Stuttering(2))
    assert (run.figures["goodput_per_s"], run.trials[0].met, run.trials[0].missed) == (1000, 18, 2)
    assert "--max-rate" in run.notes[0]


def test_rate_that_can_no_longer_pass_is_given_up_with_no_failures():
    run = search(Stuttering(3, hangs=True))
    assert (run.figures["goodput_per_s"], run.trials[0].missed, run.failures) == (0, 3, {})
    assert "--min-rate" in run.notes[0]
