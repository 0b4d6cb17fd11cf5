"""How routers keep their view of a rank fresh."""

import pytest
from msgspec import structs

from router.ranks.monitor import HEARTBEAT_SECONDS
from tests.scripted.runtime import scripted


def polls_in(cluster, rank, seconds):
    before = rank.polls
    yield cluster.sleep(seconds)
    return rank.polls - before


@scripted
def test_a_rank_that_pushes_its_changes_is_polled_only_for_a_heartbeat(cluster):
    (rank,) = yield from cluster.start("mixed")
    cluster.submit([1], 400)
    assert (yield from polls_in(cluster, cluster.rank_state(rank), 2)) == pytest.approx(2 / HEARTBEAT_SECONDS, abs=1)
    yield cluster.done()
    assert cluster.router.dispatcher.can_tick_slowly


@scripted
def test_a_rank_that_pushes_nothing_is_polled_at_every_interval(cluster):
    cluster.add_router()
    rank = cluster.add_rank("mixed")
    answer = rank.core.on_claim
    rank.core.on_claim = lambda peer, task, claim, now: answer(
        peer, task, structs.replace(claim, push_interval=None), now
    )
    yield cluster.settled()
    assert (yield from polls_in(cluster, cluster.rank_state(rank), 2)) == pytest.approx(40, abs=1)
    assert not cluster.router.dispatcher.can_tick_slowly


@scripted
def test_a_router_hears_of_another_routers_work_within_an_interval(cluster):
    (rank,) = yield from cluster.start("mixed")
    other = cluster.router
    cluster.add_router()
    yield cluster.settled()
    seen = cluster.rank_state(rank)
    for count in (1, 2, 3):
        cluster.submit([count], 200, router=other)
        yield cluster.until(lambda count=count: seen.payload.running_request_num == count, "it has heard", 0.07)
    yield cluster.done()
    yield cluster.until(lambda: not seen.payload.busy, "it has heard of their end", 0.07)


@pytest.mark.parametrize(("blocks", "least", "most"), [(10_000, 0, 10), (60, 20, 60)])
@scripted
def test_jitter_and_a_few_blocks_of_many_are_seldom_news(cluster, blocks, least, most):
    (rank,) = yield from cluster.start("mixed", blocks=blocks)
    client, seen, payloads = cluster.submit([1], 200), cluster.rank_state(rank), []
    for count in range(10, 190):
        rank.device.slowness = 1.5 if count % 10 < 5 else 0.5
        yield cluster.tokens(client, count)
        if seen.payload not in payloads:
            payloads.append(seen.payload)
    assert least < len(payloads) <= most


@scripted
def test_an_idle_rank_sends_nothing_unasked(cluster):
    (rank,) = yield from cluster.start("mixed")
    seen, heard = cluster.rank_state(rank), set()
    before, until = seen.polls, cluster.world.now + 3
    while cluster.world.now < until:
        yield
        heard.add(seen.heard)
    assert len(heard) <= seen.polls - before + 1


@scripted
def test_a_short_rank_timeout_quickens_the_heartbeat(cluster):
    (rank,) = yield from cluster.start("mixed", rank_timeout=0.5)
    lease = cluster.rank_state(rank).lease
    yield cluster.sleep(5)
    assert cluster.rank_state(rank).lease == lease


@scripted
def test_a_silent_rank_ends_slow_ticks_well_before_it_is_given_up(cluster):
    (rank,) = yield from cluster.start("mixed")
    dispatcher = cluster.router.dispatcher
    yield cluster.until(lambda: dispatcher.can_tick_slowly, "it ticks slowly")
    rank.freeze()
    yield cluster.until(lambda: not dispatcher.can_tick_slowly, "it watches closely", 3 * HEARTBEAT_SECONDS)
    assert cluster.rank_state(rank).ready


@scripted
def test_a_queue_or_a_lost_rank_ends_slow_ticks(cluster):
    (rank,) = yield from cluster.start("mixed", slots=1)
    dispatcher = cluster.router.dispatcher
    yield cluster.until(lambda: dispatcher.can_tick_slowly, "it ticks slowly")
    cluster.submit([1], 50)
    assert dispatcher.can_tick_slowly
    cluster.submit([2], 50)
    assert not dispatcher.can_tick_slowly
    yield cluster.until(lambda: all(lease.wants_room for lease in rank.core.leases.values()), "the rank knows", 0.11)
    yield cluster.until(lambda: dispatcher.can_tick_slowly, "it ticks slowly again")
    yield cluster.done()
    rank.kill()
    yield cluster.until(lambda: cluster.rank_state(rank).state == "down", "the rank is down")
    assert not dispatcher.can_tick_slowly
