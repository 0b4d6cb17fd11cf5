import asyncio
from collections import Counter
from itertools import pairwise
from random import Random
from statistics import mean, stdev

import pytest

from baton.bench.arrivals import closed_loop, open_loop, poisson
from baton.bench.calls import TextCall

CALL = TextCall(" a", 1)


class Gathering:
    """A client whose calls end only once so many are open."""

    def __init__(self, count):
        self.barrier = asyncio.Barrier(count)
        self.open = self.most = 0

    async def make(self, outcome):
        self.open += 1
        self.most = max(self.most, self.open)
        await self.barrier.wait()
        self.open -= 1
        return outcome


def test_closed_loop_keeps_just_so_many_calls_open():
    client = Gathering(4)
    assert len(asyncio.run(closed_loop(client, [CALL] * 12, 4))) == 12
    assert client.most == 4


def test_open_loop_does_not_wait_for_replies():
    client = Gathering(200)
    asyncio.run(open_loop(client, [(index / 1e4, CALL) for index in range(200)]))
    assert client.most == 200


def test_idle_hours_are_cut():
    assert len(asyncio.run(open_loop(Gathering(1), [(0, CALL), (3600, CALL)], cut_idle=True))) == 2


def test_poisson_gaps_are_exponential_and_one_prompt_in_four_is_long():
    timetable = poisson(5, 2000, 0, Random(0))
    gaps = [later - earlier for (earlier, _), (later, _) in pairwise(timetable)]
    assert (mean(gaps), stdev(gaps)) == (pytest.approx(0.2, rel=0.01), pytest.approx(0.2, rel=0.1))
    assert Counter((len(call.prompt.split()), call.tokens) for _, call in timetable) == {
        (1024, 64): 500,
        (64, 64): 1500,
    }


def test_one_pattern_serves_every_rate_with_new_prompts():
    for (time, call), (sooner, other) in zip(poisson(1, 20, 7, Random(1)), poisson(4, 20, 7, Random(2)), strict=True):
        assert sooner == pytest.approx(time / 4)
        assert call.prompt != other.prompt
        assert call.prompt.count(" ") == other.prompt.count(" ")
