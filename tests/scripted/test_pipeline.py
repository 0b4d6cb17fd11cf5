"""A rank under --pp has a step in flight for each stage, and samples a token only once its step is back."""

import pytest

from tests.scripted.runtime import scripted
from tests.scripted.toys import CACHES, LONG, OTHER


@scripted
def test_the_streams_are_dealt_evenly_over_the_stages(cluster):
    (rank,) = yield from cluster.start("mixed", stages=3)
    clients = [cluster.submit([1, 2, seed], 40) for seed in range(6)]
    yield cluster.tokens(clients[-1], 10)
    assert [len(step.rows) for step in rank.scheduler.in_flight] == [2, 2, 2]
    yield cluster.done()
    assert all(client.right for client in clients)


@scripted
def test_the_chunks_of_one_prompt_follow_each_other_through_the_stages(cluster):
    (rank,) = yield from cluster.start("mixed", stages=3)
    client = cluster.submit(LONG)
    yield cluster.until(lambda: rank.scheduler.in_flight, "the prompt has begun")
    assert [step.rows[0].start for step in rank.scheduler.in_flight] == [0, 16, 32]
    yield cluster.done()
    assert client.right


@pytest.mark.parametrize("speculate", ["off", "reckless"])
@pytest.mark.parametrize("cache", CACHES)
@scripted
def test_no_step_needs_a_token_that_is_still_in_flight_even_when_the_cache_runs_out(cluster, cache, speculate):
    ranks = yield from cluster.start("prefill", "decode", stages=4, cache=cache, speculate=speculate)
    clients = [cluster.submit(prompt[seed:], 90) for prompt in (LONG, OTHER) for seed in range(2)]
    yield cluster.done()
    assert all(client.right for client in clients)
    assert all(row.tokens for rank in ranks for step in rank.device.steps for row in step.rows)
