"""Speculation in the real scheduler: it changes no token, and its depth follows what it gains and costs."""

import pytest

from adapter.roles import Stage
from baton.virtual.rank import VirtualRank
from node.text.speculation.planner import LOGIT_ROWS
from tests.scripted import toys
from tests.scripted.runtime import Cluster, scripted
from tests.scripted.toys import LONG


def verified(rank, last=None):
    return sum(row.proposed for step in rank.device.steps[-(last or 0) :] for row in step.rows)


def speedup(streams, tokens, *, depth=1, **device):
    """Serves the same streams with the tuned policy and with none. Gives the ratio of speeds, and the tuned rank."""
    seconds = {}
    for speculate in ("off", "tuned"):
        cluster = Cluster()
        cluster.rank_class = VirtualRank  # other tests check the accounts, which is slow for so many tokens

        def script(cluster=cluster, speculate=speculate):
            sizes = {"blocks": 4096, "slots": 32, "step_tokens": 64, "depth": depth}
            [rank] = yield from cluster.start("mixed", speculate=speculate, **sizes)
            vars(rank.device).update(device)
            began, clients = cluster.world.now, [cluster.submit([seed], tokens, seed=seed) for seed in range(streams)]
            yield cluster.done()
            seconds[speculate] = cluster.world.now - began
            assert all(client.right for client in clients)

        cluster.run(script())
    return seconds["off"] / seconds["tuned"], next(iter(cluster.ranks.values()))


@pytest.mark.parametrize("cache", toys.CACHES)
@scripted
def test_the_text_survives_a_handoff_and_a_kill(cluster, cache):
    _, first, second = yield from cluster.start("prefill", "decode", "decode", cache=cache, speculate="reckless draft")
    client = cluster.submit(LONG[:30], 80, logprobs=0)
    yield cluster.tokens(client, 30)
    doomed, spared = (first, second) if cluster.task(first, client) else (second, first)
    doomed.kill()
    yield cluster.done()
    assert client.right and verified(doomed) and verified(spared)


@pytest.mark.parametrize("cache", toys.CACHES)
@scripted
def test_the_next_turn_hits_the_last_block_boundary_though_a_step_jumped_over_it(cluster, cache):
    yield from cluster.start("mixed", cache=cache, speculate="reckless")
    client = cluster.submit(LONG[:30], 80)
    yield cluster.done()
    turn = cluster.submit([*client.work.prompt, *(token.id for token in client.output), 1, 2])
    yield cluster.done()
    assert turn.right and turn.request.cached_tokens == 108


@scripted
def test_an_output_ends_at_its_stop_token_or_its_limit_in_the_middle_of_a_proposal(cluster):
    [rank] = yield from cluster.start("mixed", speculate="reckless", step_tokens=64)
    rank.device.accuracy = 1.0
    clients = [cluster.submit([1], length) for length in range(1, 12)]
    clients += [cluster.submit([1], stop_tokens=[token.id]) for token in clients[-1].expected()]
    yield cluster.done()
    assert all(client.right for client in clients) and verified(rank)


@scripted
def test_proposals_take_only_the_tokens_and_logits_that_a_step_has_left(cluster):
    [rank] = yield from cluster.start("mixed", speculate="reckless", blocks=512, slots=24, step_tokens=96)
    for seed in range(20):
        cluster.submit([seed], seed=seed)
    yield cluster.tokens(cluster.clients[0], 5)
    cluster.submit(LONG)
    yield cluster.done()
    assert max(sum(row.count for row in step.rows) for step in rank.device.steps) == 96
    assert max(sum(row.last + row.proposed for row in step.rows) for step in rank.device.steps) == LOGIT_ROWS


@scripted
def test_states_for_proposals_preempt_nobody(cluster):
    [rank] = yield from cluster.start("mixed", speculate="reckless", cache="hybrid", blocks=26)
    client = cluster.submit(LONG[:20], 80)
    yield cluster.done()
    assert client.right and verified(rank) and not cluster.retries("preempted")


@scripted
def test_the_watchdog_allows_for_a_draft_that_catches_up_with_a_prompt(cluster):
    _, rank = yield from cluster.start("prefill", "decode", speculate="reckless draft", step_tokens=64)
    scheduler = rank.core.scheduler
    cluster.submit(LONG)
    yield cluster.until(lambda: scheduler.in_flight, "the decode rank has a step")
    assert scheduler.predicted_seconds() > 64 / scheduler.speeds[Stage.PREFILL]
    yield cluster.done()


@pytest.mark.parametrize("depth", [1, 2])
def test_a_good_proposer_speeds_up_a_lone_stream_and_the_payload_says_by_how_much(depth):
    gain, rank = speedup(1, 900, depth=depth, accuracy=0.8, draft_seconds=0.0005)
    payload = rank.core.payload()
    assert gain > 1.8 and payload.speedup == pytest.approx(gain, rel=0.2) and 0.4 < payload.acceptance < 0.8
    assert payload.speeds[Stage.DECODE] == pytest.approx(100, rel=0.1)  # that of a plain step


@pytest.mark.parametrize(
    ("streams", "device"),
    [
        (1, {"accuracy": 0.0}),
        (1, {"accuracy": 0.0, "draft_seconds": 0.001}),
        (1, {"accuracy": 0.5, "token_seconds": 0.05}),
        (16, {"accuracy": 0.4}),
    ],
    ids=["always wrong", "wrong and slow", "tokens cost what steps do", "a crowd"],
)
def test_speculation_that_does_not_pay_stops(streams, device):
    gain, rank = speedup(streams, 900 if streams == 1 else 200, **device)
    assert gain > 0.97 and verified(rank, last=100) < 15
