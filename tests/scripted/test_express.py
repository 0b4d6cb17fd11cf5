"""Steps that give each leg only a plain token go around the books, and nobody can tell."""

import pytest
from msgspec import structs

from adapter.messages import Report
from router.history import History
from tests.scripted.runtime import scripted
from tests.scripted.toys import LONG, OTHER


def again(report):
    return report.again


def until_express(cluster, client):
    return cluster.until(lambda before=client.expressed: client.expressed >= before + 3, "tokens go by express")


def metric(cluster, name):
    return cluster.router.dispatcher.metrics.registry.get_sample_value(name, {"model": "text"})


@pytest.mark.parametrize("roles", [["mixed"], ["prefill", "decode"]])
@scripted
def test_most_tokens_go_by_express_and_all_are_counted(cluster, roles):
    yield from cluster.start(*roles, blocks=1024)
    clients = [cluster.submit(LONG, 300), cluster.submit(OTHER, 200)]
    yield cluster.done()
    assert all(client.right and client.expressed > 0.8 * client.work.max_tokens for client in clients)
    assert metric(cluster, "baton_generation_tokens_total") == 500
    assert metric(cluster, "baton_inter_token_latency_seconds_count") == 498
    spans = sum(client.times[-1] - client.times[0] for client in clients)
    assert metric(cluster, "baton_inter_token_latency_seconds_sum") == pytest.approx(spans)


@scripted
def test_the_books_are_at_most_a_tick_behind(cluster):
    yield from cluster.start("mixed", blocks=1024)
    client = cluster.submit(LONG, 300)
    yield until_express(cluster, client)
    cluster.router.handle(cluster.router.tick)
    assert metric(cluster, "baton_generation_tokens_total") == len(client.flight.output) == len(client.output)


@scripted
def test_a_slot_of_the_history_has_every_token_that_was_sent(cluster):
    yield from cluster.start("mixed", blocks=1024)
    client, history = cluster.submit(LONG, 300), History(cluster.router.dispatcher)
    yield until_express(cluster, client)
    history.close(1)
    assert history.since(1)[1]["text"]["tokens"] == len(client.output)


@scripted
def test_an_express_outlives_a_poll(cluster):
    (rank,) = yield from cluster.start("mixed", blocks=1024)
    client, link = cluster.submit(LONG, 100), cluster.link(rank)
    yield until_express(cluster, client)
    express, updated, link.next_poll = link.express, link.updated, 0
    cluster.router.handle(cluster.router.tick)
    yield cluster.until(lambda: link.updated > updated, "the poll is answered")
    assert link.express is express
    yield cluster.done()
    assert client.right


@scripted
def test_a_request_resumes_after_the_last_token_that_went_by_express(cluster):
    ranks = yield from cluster.start("mixed", "mixed", blocks=1024)
    client = cluster.submit(LONG, 100)
    yield until_express(cluster, client)
    next(rank for rank in ranks if cluster.leg(rank, client)).kill()
    yield cluster.done()
    assert client.right and cluster.retries("crash") == 1


@scripted
def test_one_client_may_leave_while_the_others_go_on(cluster):
    yield from cluster.start("mixed", blocks=1024)
    leaver, stayer = cluster.submit(LONG, 100), cluster.submit(OTHER, 100)
    yield until_express(cluster, stayer)
    flight = leaver.flight
    leaver.cancel()
    yield cluster.done()
    assert stayer.right and len(flight.output) == len(leaver.output) < 100


@scripted
def test_a_step_that_is_late_or_repeated_reaches_the_client_once_and_in_order(cluster):
    yield from cluster.start("mixed", blocks=1024)
    client = cluster.submit(LONG, 100)
    yield until_express(cluster, client)
    cluster.repeat_next(Report, again)
    yield until_express(cluster, client)
    assert not cluster.retries("gap")
    late = cluster.hold_next(Report, again)
    yield cluster.arrival(Report, again)
    late.deliver()
    yield cluster.done()
    assert client.right and cluster.retries("gap") == 1


@scripted
def test_a_step_of_the_wrong_size_ends_the_lease(cluster):
    yield from cluster.start("mixed", blocks=1024)
    client = cluster.submit(LONG, 100)
    yield until_express(cluster, client)
    trap = cluster.hold_next(Report, again)
    yield trap.caught
    trap.message.again.append(1)
    trap.deliver()
    yield cluster.done()
    assert client.right and cluster.retries("gap") == 1


@scripted
def test_a_router_that_does_not_ask_gets_every_token_spelled_out(cluster):
    cluster.add_router()
    rank = cluster.add_rank("mixed")
    answer = rank.core.on_claim
    rank.core.on_claim = lambda peer, task, claim, now: answer(peer, task, structs.replace(claim, again=False), now)
    yield cluster.settled()
    trap, client = cluster.hold_next(Report, again), cluster.submit(LONG, 50)
    yield cluster.done()
    assert client.right and not trap.envelope
