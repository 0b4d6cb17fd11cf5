"""Ranks under --dp-attention and --cp: where requests and blocks go, and what routers are told."""

import pytest

from adapter.hashes import HintState
from node.scheduling.task import Phase
from tests.scripted.runtime import scripted
from tests.scripted.toys import BLOCK_SIZE, CACHES, LONG, OTHER


def replica_of(cluster, rank, client):
    return rank.scheduler.replicas.pools.index(cluster.task(rank, client).cache.pool)


@scripted
def test_a_burst_spreads_evenly_and_every_replica_prefills_at_once(cluster):
    (rank,) = yield from cluster.start("mixed", holders=(3, 1), slots=6)
    clients = [cluster.submit([first, *LONG], 200) for first in range(6)]
    yield cluster.tokens(clients[-1], 1)
    assert rank.core.payload().replica_requests == (2, 2, 2)
    assert max(sum(row.count for row in step.rows) for step in rank.device.steps) == 3 * 16
    yield cluster.done()
    assert all(client.right for client in clients)


@scripted
def test_a_prefix_stays_with_its_replica_until_that_is_much_busier(cluster):
    (rank,) = yield from cluster.start("mixed", holders=(2, 1), blocks=512)
    clients = []
    for last in range(4):
        clients.append(cluster.submit([*LONG, last], 200))
        yield cluster.tokens(clients[-1], 1)
    # Two running requests outweigh these 100 tokens, and one doesn't.
    assert [replica_of(cluster, rank, client) for client in clients] == [0, 0, 1, 1]
    yield cluster.done()
    assert all(client.right for client in clients)


@scripted
def test_a_rank_reports_and_admits_what_one_replica_can_hold(cluster):
    (rank,) = yield from cluster.start("mixed", holders=(2, 1), blocks=40)
    assert rank.core.payload().max_block_num == 40
    first = cluster.submit(LONG, 20)
    yield cluster.tokens(first, 1)
    assert rank.core.payload().block_num == 40
    second, third = cluster.submit(OTHER, 20), cluster.submit(OTHER[::-1][:60], 20)
    yield cluster.tokens(second, 1)
    assert rank.core.payload().block_num == 10 and cluster.task(rank, third) is None  # 20 are free, but not together
    yield cluster.done()
    assert first.right and second.right and third.right


@scripted
def test_a_prefix_counts_as_free_room_only_if_every_replica_holds_it(cluster):
    (rank,) = yield from cluster.start("mixed", holders=(2, 1), blocks=512)
    yield cluster.tokens(cluster.submit(LONG, 300), 1)
    assert set(rank.scheduler.hints().values()) == {HintState.EVICTABLE}
    for _ in range(2):
        yield cluster.tokens(cluster.submit(LONG, 300), 1)
    assert HintState.HELD in rank.scheduler.hints().values()
    yield cluster.done()


@scripted
def test_a_full_replica_preempts_only_its_own_requests(cluster):
    (rank,) = yield from cluster.start("mixed", holders=(2, 1), blocks=64)
    clients = []
    for prompt, length in ((LONG[:8], 200), (OTHER[:8], 150), (OTHER[8:16], 200)):
        clients.append(cluster.submit(prompt, length, priority=int(length == 150)))
        yield cluster.tokens(clients[-1], 1)
    assert [replica_of(cluster, rank, client) for client in clients] == [0, 1, 0]
    alone = cluster.task(rank, clients[1])
    yield cluster.until(lambda: cluster.retries("preempted"), "a request is preempted")
    assert alone.phase is Phase.RUNNING  # although it is the least urgent
    yield cluster.done()
    assert all(client.right for client in clients)


@pytest.mark.parametrize("cache", CACHES)
@scripted
def test_the_longest_text_that_a_rank_of_stripes_reports_fits_it_and_no_one_stripe(cluster, cache):
    ranks = yield from cluster.start("prefill", "decode", holders=(1, 3), blocks=60, cache=cache)
    longest = min(ranks[0].core.payload().max_block_num * BLOCK_SIZE, 300)
    assert longest > 2 * 20 * BLOCK_SIZE
    clients = [cluster.submit((LONG * 3)[: longest - 70], 70), cluster.submit(OTHER[:3], longest - 3)]
    yield cluster.done()
    assert all(client.right for client in clients) and not cluster.retries("handoff")
