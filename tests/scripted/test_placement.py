"""Where requests go, and when roles change."""

import itertools

import pytest

from adapter.messages import SetRole
from adapter.roles import Role, Stage
from node.scheduling.task import Phase
from node.text.pacing import MIN_PROMPT_TOKENS
from tests.scripted.runtime import scripted
from tests.scripted.toys import LONG, OTHER

HEAD = LONG * 7


def route(client):
    return tuple(client.request.route.values())


@scripted
def test_a_prompt_goes_where_its_prefix_is_and_a_new_router_catches_up(cluster):
    yield from cluster.start("mixed", "mixed", "mixed", "mixed", blocks=256)
    cluster.submit(OTHER * 2)
    first = cluster.submit(LONG * 2)
    yield cluster.done()
    cluster.add_router()
    yield cluster.settled()
    yield cluster.done(second := cluster.submit(LONG * 2 + [1]))
    assert route(second) == route(first) != route(cluster.clients[0])
    assert second.request.cached_tokens == 200


@pytest.mark.parametrize("fast", [0, 1])
@scripted
def test_a_stream_goes_to_the_rank_that_speculation_has_made_faster(cluster, fast):
    cluster.add_router()
    ranks = [cluster.add_rank("mixed", speculate="tuned" if index == fast else "off") for index in range(2)]
    ranks[fast].device.accuracy = 1.0
    yield cluster.settled()
    yield cluster.done(*(cluster.submit([seed], 200, seed=seed) for seed in range(2)))
    yield cluster.sleep(0.1)
    assert cluster.rank_state(ranks[fast]).payload.speedup > 1.2
    later = [cluster.submit([seed], 100, seed=seed) for seed in (7, 8)]
    yield cluster.done()
    assert {rank for client in later for rank in route(client)} == {f"rank-{fast}"}


@scripted
def test_a_router_hears_of_evictions(cluster):
    (rank,) = yield from cluster.start("mixed", blocks=40)
    for prompt in (LONG, OTHER + OTHER[:50]):
        yield cluster.done(cluster.submit(prompt, 1))
        yield cluster.sleep(0.1)
        assert set(cluster.rank_state(rank).hints) == set(rank.scheduler.hints())
    assert len(cluster.rank_state(rank).hints) == 2


@scripted
def test_a_faster_rank_gets_more_of_the_work(cluster):
    slow, fast = yield from cluster.start("mixed", "mixed", blocks=999, slots=32, step_tokens=32)
    slow.device.slowness = 4
    for turn in range(2):  # the first shows their speeds
        clients = [cluster.submit([turn, first, *LONG], 40) for first in range(20)]
        yield cluster.done()
    assert sum(route(client)[0] == fast.id for client in clients) >= 14


@pytest.mark.parametrize(("page_seconds", "pulls"), [(0.0001, True), (0.01, False)])
@scripted
def test_a_busy_ranks_long_prefix_is_pulled_if_the_link_is_fast_enough(cluster, page_seconds, pulls):
    yield from cluster.start("mixed", "mixed", blocks=999, page_seconds=page_seconds)
    yield cluster.done(first := cluster.submit(HEAD, 1))
    holder = cluster.ranks[route(first)[0]]
    busy = [cluster.submit(HEAD[:300] + [turn] * 600, 1) for turn in range(1)]
    puller = cluster.submit([*HEAD, 1, 2, 3])
    yield cluster.done()
    assert route(busy[0])[0] == holder.id
    assert (route(puller)[0] != holder.id) == pulls
    assert puller.request.cached_tokens == 700
    assert puller.right


@pytest.mark.parametrize(("policy", "ranks"), [("round-robin", [0, 1, 0, 1]), ("least-loaded", [0, 1, 1, 1])])
@scripted
def test_the_baselines_ignore_speed_and_cache(cluster, policy, ranks):
    yield from cluster.start("mixed", "mixed", policy=policy)
    clients = [cluster.submit(prompt, 1) for prompt in (LONG, [1], [2], [3])]
    assert [route(client)[0] for client in clients] == [f"rank-{index}" for index in ranks]
    yield cluster.done()


@scripted
def test_auto_splits_a_long_prompt_but_not_a_short_or_a_cached_one(cluster):
    prefill, decode = yield from cluster.start("prefill", "decode", split="auto", blocks=256, page_seconds=0.0008)
    yield cluster.probed(prefill, decode)
    for prompt, expected in ((LONG[:20], decode), (LONG * 3, prefill), (LONG * 3 + [1, 2], decode)):
        yield cluster.done(client := cluster.submit(prompt))
        yield cluster.sleep(0.1)
        assert route(client) == (expected.id, decode.id)
        assert client.right


@scripted
def test_a_decode_rank_helps_with_a_backlog_but_keeps_its_gap(cluster):
    prefill, decode = yield from cluster.start("prefill", "decode", split="auto", blocks=999, gap_target=0.025)
    prefill.scheduler.speeds[Stage.PREFILL] = 500.0
    stream = cluster.submit([1], 300)
    yield cluster.until(
        lambda: cluster.rank_state(prefill).payload.speeds[Stage.PREFILL] == 500, "the router has heard"
    )
    prompts = [cluster.submit([first, *LONG, *LONG], 2) for first in range(6)]
    yield cluster.done()
    assert any(route(client)[0] == decode.id for client in prompts)
    assert max(later - earlier for earlier, later in itertools.pairwise(stream.times)) <= 0.025


@scripted
def test_an_idle_prefill_rank_gets_a_long_prompt_although_it_seems_slower(cluster):
    prefill, decode = yield from cluster.start("prefill", "decode", split="auto", blocks=999)
    prefill.scheduler.speeds[Stage.PREFILL] = 300.0
    cluster.submit([1], 300)
    yield cluster.until(
        lambda: cluster.rank_state(prefill).payload.speeds[Stage.PREFILL] == 300, "the router has heard"
    )
    client = cluster.submit([*LONG, *LONG], 2)
    yield cluster.done()
    assert route(client) == (prefill.id, decode.id)


@scripted
def test_a_prefill_rank_that_is_slowed_by_a_stream_of_its_own_is_not_idle(cluster):
    prefill, decode = yield from cluster.start("prefill", "decode", split="auto", blocks=999, slots=2)
    streams = [cluster.submit([first], length) for first, length in enumerate((5, 400, 400))]
    prefill.scheduler.speeds[Stage.PREFILL] = 300.0
    yield cluster.done(streams[0])
    yield cluster.sleep(0.1)
    client = cluster.submit([*LONG, *LONG], 2)
    yield cluster.done()
    assert (route(streams[2])[1], route(client)[0]) == (prefill.id, decode.id)


@scripted
def test_a_paced_prompt_gives_way_to_a_request_that_waits_for_its_second_token(cluster):
    _, decode = yield from cluster.start("prefill", "decode", split="auto", blocks=999, gap_target=0.05)
    for first in range(8):
        cluster.submit([first, *LONG, *LONG], 2)
    shares = {True: [], False: []}
    while not all(client.end for client in cluster.clients):
        yield
        for step in decode.scheduler.in_flight:
            tasks = [decode.scheduler.tasks[row.task] for row in step.rows]
            joins = any(
                not task.prefills and row.start == task.prefill_length
                for task, row in zip(tasks, step.rows, strict=True)
            )
            shares[joins].append(max(row.count for row in step.rows))
    assert max(shares[True]) == MIN_PROMPT_TOKENS < max(shares[False])


@scripted
def test_a_decode_rank_paces_its_prompts_while_a_request_is_on_its_way(cluster):
    _, decode = yield from cluster.start("prefill", "decode", split="auto", blocks=999, gap_target=0.025)
    handed = cluster.submit([*LONG, *LONG, *LONG], 2)
    yield cluster.phase(decode, handed, Phase.PULLING)
    short = cluster.submit(OTHER[:60], 2)
    yield cluster.until(lambda: decode.scheduler.in_flight, "the decode rank prefills")
    assert route(short)[0] == decode.id
    assert MIN_PROMPT_TOKENS <= decode.scheduler.in_flight[0].rows[0].count <= 10
    yield cluster.done()


@scripted
def test_an_idle_prefill_rank_decodes_when_the_decode_ranks_are_full(cluster):
    prefill, decode = yield from cluster.start("prefill", "decode", split="auto", slots=2)
    clients = [cluster.submit([first], 100) for first in range(3)]
    yield cluster.done()
    assert [route(client)[1] for client in clients] == [decode.id, decode.id, prefill.id]


@scripted
def test_an_image_is_drawn_to_a_batch_that_it_can_join(cluster):
    yield from cluster.start("encode", "denoise", "denoise", "vae")
    first = cluster.draw()
    yield cluster.sleep(0.3)
    same, other = cluster.draw(), cluster.draw(size=128)
    assert same.request.route[Stage.DENOISE] == first.request.route[Stage.DENOISE] != other.request.route[Stage.DENOISE]
    yield cluster.done()


@scripted
def test_a_role_change_loses_no_request(cluster):
    yield from cluster.start("prefill", "decode", "decode")
    client = cluster.submit(LONG, 100)
    yield cluster.tokens(client, 5)
    changed = cluster.ranks[client.request.route[Stage.DECODE]]
    cluster.router.handle(
        lambda: cluster.router.dispatcher.tracker.order(cluster.rank_state(changed), SetRole(Role.PREFILL))
    )
    yield cluster.tokens(client, 10)
    later = [cluster.submit([first, *OTHER]) for first in range(3)]
    yield cluster.done()
    assert all(route(each)[1] != changed.id for each in later)
    assert all(each.right for each in cluster.clients)


@scripted
def test_roles_follow_a_steady_load_once_and_within_the_minimum_with_two_routers(cluster):
    settings = {"split": "always", "rebalance": True, "min_decode": 2, "first_token_target": 0.5}
    cluster.add_router(**settings)
    ranks = yield from cluster.start("prefill", *["decode"] * 4, blocks=256, **settings)
    history = []
    for turn in range(160):
        cluster.submit([turn % 50, turn // 50, *LONG, *LONG], 2, router=cluster.routers[turn % 2])
        yield cluster.sleep(0.15)
        history.append(sum(rank.scheduler.identity.splitwise_role is Role.PREFILL for rank in ranks))
    yield cluster.done()
    assert [count for count, _ in itertools.groupby(history)] == [1, 2, 3]
    assert all(client.right for client in cluster.clients)


@pytest.mark.parametrize("roles", [("prefill", "decode"), ("mixed", "mixed")])
@scripted
def test_a_burst_with_one_prompt_computes_it_at_most_once_on_each_rank(cluster, roles):
    ranks = yield from cluster.start(*roles, split="auto", blocks=1200)
    clients = [cluster.submit(HEAD, seed=seed) for seed in range(4)]
    yield cluster.done()
    computed = [sum(row.count for step in rank.device.steps for row in step.rows if row.start < 700) for rank in ranks]
    assert sorted(computed) == [0, 700 + 3 * 4]
    assert all(client.right for client in clients)


@scripted
def test_a_small_rank_lends_a_prefix_of_a_prompt_that_it_could_not_hold(cluster):
    yield from cluster.start("mixed", blocks=160)
    yield cluster.done(cluster.submit(HEAD[:600], 1))
    cluster.add_rank("mixed", blocks=999)
    yield cluster.settled()
    yield cluster.done(client := cluster.submit(HEAD + OTHER))
    assert client.right
    assert client.request.cached_tokens == 600
