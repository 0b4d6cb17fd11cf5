"""Clients that leave, and routers that die."""

import pytest

from adapter.messages import Cancel, Output, Submit
from node.scheduling.lease import LEASE_SECONDS
from node.scheduling.task import Phase
from router.ranks.monitor import HEARTBEAT_SECONDS
from tests.scripted.runtime import scripted
from tests.scripted.toys import LONG, OTHER


@scripted
def test_a_client_that_leaves_the_queue_is_never_served(cluster):
    (rank,) = yield from cluster.start("mixed", slots=1)
    first, second = cluster.submit(LONG), cluster.submit(OTHER)
    second.cancel()
    yield cluster.done()
    assert first.right
    assert not second.results
    assert all(row.work.prompt == LONG for step in rank.device.steps for row in step.rows)


@pytest.mark.parametrize(("where", "phase"), [(0, Phase.RUNNING), (1, Phase.PULLING), (1, Phase.RUNNING)])
@scripted
def test_text_work_stops_within_a_step_of_the_client_leaving(cluster, where, phase):
    ranks = yield from cluster.start("prefill", "decode")
    client = cluster.submit(LONG, 200)
    yield cluster.phase(ranks[where], client, phase)
    before = [len(rank.device.steps) for rank in ranks]
    client.cancel()
    yield cluster.sleep(0.2)
    assert all(len(rank.device.steps) <= count + 1 for rank, count in zip(ranks, before, strict=True))
    assert not any(rank.scheduler.tasks for rank in ranks)


@scripted
def test_denoising_stops_within_a_step_of_the_client_leaving(cluster):
    _, denoise, vae = yield from cluster.start("encode", "denoise", "vae")
    client = cluster.draw()
    yield cluster.until(lambda: len(denoise.device.steps) == 5, "five steps are done")
    client.cancel()
    yield cluster.sleep(1)
    assert len(denoise.device.steps) <= 6
    assert not vae.device.steps


@scripted
def test_leaving_in_the_step_that_ends_prefill_frees_both_ranks_once(cluster):
    prefill, decode = yield from cluster.start("prefill", "decode")
    client = cluster.submit(LONG)
    steps = prefill.scheduler.in_flight
    yield cluster.until(lambda: steps and steps[0].rows[0].last, "the last chunk is being computed")
    client.cancel()
    yield cluster.sleep(0.1)  # a second release would raise
    assert prefill.scheduler.replicas.pools[0].num_free == decode.scheduler.replicas.pools[0].num_free == 128
    assert not client.results


@scripted
def test_decode_lets_go_when_the_prefill_rank_dies_and_no_cancel_arrives(cluster):
    prefill, decode = yield from cluster.start("prefill", "decode")
    client = cluster.submit(LONG)
    yield cluster.phase(decode, client, Phase.PULLING)
    cluster.partition(cluster.router, decode)
    cluster.hold_next(Cancel, receiver=prefill)
    client.cancel()
    prefill.kill()
    yield cluster.until(
        lambda: decode.scheduler.replicas.pools[0].num_free == 128, "decode's blocks are free", LEASE_SECONDS + 1
    )


@scripted
def test_a_lost_cancel_is_made_up_for_by_the_next_poll(cluster):
    (rank,) = yield from cluster.start("mixed", blocks=300)
    client = cluster.submit(LONG, 900)
    yield cluster.tokens(client, 2)
    cluster.hold_next(Cancel)
    client.cancel()
    yield cluster.until(lambda: not rank.scheduler.tasks, "the rank has dropped it", HEARTBEAT_SECONDS + 0.1)


@scripted
def test_a_lease_runs_out_although_an_older_one_is_renewed(cluster):
    prefill, decode = yield from cluster.start("prefill", "decode")
    older, later = cluster.router, cluster.add_router(split="always")
    yield cluster.settled()
    cluster.hold_next(Submit, receiver=decode)
    orphan = cluster.submit(LONG, router=later)
    yield cluster.phase(prefill, orphan, Phase.RUNNING)
    later.kill()
    yield cluster.phase(prefill, orphan, Phase.HOLDING)
    yield cluster.until(lambda: not prefill.scheduler.tasks, "the later lease has run out", LEASE_SECONDS + 1)
    assert list(prefill.core.leases) == [older.dispatcher.registry.ranks[prefill.address].lease]


@scripted
def test_a_new_router_needs_nothing_from_the_one_that_died(cluster):
    _, decode = yield from cluster.start("prefill", "decode", blocks=300)
    decode.device.slowness = 10
    orphan = cluster.submit(LONG, 900)
    yield cluster.arrival(Output, sender=decode)
    cluster.router.kill()
    cluster.add_router(split="always")
    yield cluster.settled()
    client = cluster.submit(OTHER)
    yield cluster.done(client)
    assert client.right
    yield cluster.until(lambda: not cluster.task(decode, orphan), "the orphan is dropped", LEASE_SECONDS + 1)


@scripted
def test_a_router_that_was_paused_carries_on_its_requests(cluster):
    yield from cluster.start("prefill", "decode", blocks=300)
    client = cluster.submit(LONG, 900)
    yield cluster.tokens(client, 3)
    cluster.router.freeze()
    yield cluster.sleep(LEASE_SECONDS + 1)
    cluster.router.thaw()
    yield cluster.done()
    assert client.right
    assert cluster.retries("silence") == 0
