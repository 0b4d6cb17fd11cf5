"""Several sets of weights under one name."""

from collections import Counter

import pytest
from msgspec import structs

from adapter.work import TextWork
from router.request import Origin, Outcome
from tests.scripted.runtime import Client, scripted
from tests.scripted.test_lora import add_rank as add_rank_with_adapters
from tests.scripted.toys import LONG


def two_versions(cluster, *new_roles, slots=8, **settings):
    """The old weights are 0, and have no name. The new are 1, and are named v2."""
    (old,) = yield from cluster.start("mixed", slots=slots, **settings)
    new = [cluster.add_rank(role, weights=1, version="v2", slots=slots) for role in new_roles or ["mixed"]]
    yield cluster.settled()
    return old, *new


def weights_of(client):
    """Those that gave all of its output, which its request must name."""
    weights = int(client.request.fingerprint.removeprefix("weights-"))
    assert client.output == client.expected(weights)
    return weights


def served(cluster, count):
    clients = [cluster.submit([number % 50, 1], 2) for number in range(count)]
    yield cluster.done(*clients)
    return Counter(map(weights_of, clients))


@pytest.mark.parametrize(("percent", "least", "most"), [(0, 0, 0), (10, 10, 32), (75, 132, 168), (100, 200, 200)])
@scripted
def test_a_version_gets_its_share_whatever_its_ranks(cluster, percent, least, most):
    yield from two_versions(cluster, "prefill", "decode", "decode", traffic={"v2": percent})
    assert least <= (yield from served(cluster, 200))[1] <= most
    assert {client.request.version for client in cluster.clients if weights_of(client)} <= {"v2"}


@scripted
def test_conversations_keep_their_version_on_every_router_and_move_only_to_one_whose_share_grows(cluster):
    yield from two_versions(cluster, traffic={"v2": 10})
    for percent in (10, 50):
        cluster.add_router(traffic={"v2": percent})
    yield cluster.settled()

    def on_the_new_version(dispatcher):
        model = dispatcher.registry.served["text"]
        return {key for key in range(1000) if dispatcher.version_of(model, f"chat-{key}").fingerprint == "weights-1"}

    first, second, raised = (on_the_new_version(router.dispatcher) for router in cluster.routers)
    assert first == second < raised
    assert 75 <= len(first) <= 125 and 450 <= len(raised) <= 550


@scripted
def test_percentages_that_leave_no_rest_are_weights(cluster):
    yield from two_versions(cluster, traffic={"v2": 90, "v3": 30, "of-another-model": 50})
    cluster.add_rank("mixed", weights=2, version="v3")
    yield cluster.settled()
    counts = yield from served(cluster, 200)
    assert counts[0] == 0 and 132 <= counts[1] <= 168


@pytest.mark.parametrize("percent", [0, 100])
@scripted
def test_a_version_with_no_share_serves_only_when_the_other_cannot(cluster, percent):
    ranks = yield from two_versions(cluster, traffic={"v2": percent})
    drawn_already = cluster.submit(LONG, 2)
    ranks[bool(percent)].kill()
    assert (yield from served(cluster, 10)) == {not percent: 10}
    yield cluster.done()
    assert weights_of(drawn_already) == (not percent)


@scripted
def test_a_version_that_lacks_a_role_gets_nothing_yet(cluster):
    yield from two_versions(cluster, "prefill", traffic={"v2": 100})
    assert (yield from served(cluster, 10)) == {0: 10}


@scripted
def test_a_full_version_neither_holds_up_the_other_nor_spills_into_it(cluster):
    _, new = yield from two_versions(cluster, slots=1, traffic={"v2": 50})
    new.device.slowness = 40
    clients = [cluster.submit([number, 1], 3) for number in range(20)]
    drawn = {client: int(client.request.model.fingerprint[-1]) for client in clients}
    yield cluster.done(*(client for client in clients if not drawn[client]))
    assert sum(not client.end for client in clients) > 3
    yield cluster.done()
    assert {client: weights_of(client) for client in clients} == drawn
    ends = [client.times[-1] for client in clients if drawn[client]]
    assert ends == sorted(ends)


@pytest.mark.parametrize("traffic", [{}, {"v2": 50}])
@scripted
def test_all_the_choices_of_a_reply_come_from_the_same_weights(cluster, traffic):
    yield from two_versions(cluster, slots=2, traffic=traffic)
    batches = [cluster.submit_batch([[first, each] for each in range(5)], 3) for first in range(8)]
    yield cluster.done()
    assert {frozenset(map(weights_of, batch)) for batch in batches} == {frozenset([0]), frozenset([1])}


@scripted
def test_a_stream_waits_for_its_own_weights_to_come_back(cluster):
    old, _ = yield from two_versions(cluster, traffic={"v2": 0}, recovery_timeout=5)
    client = cluster.submit(LONG, 100)
    yield cluster.tokens(client, 5)
    old.kill()
    yield cluster.sleep(4)
    cluster.restart(old)
    yield cluster.done()
    assert client.right


@scripted
def test_a_stream_whose_weights_are_gone_goes_on_with_the_others_and_says_so(cluster):
    old, _ = yield from two_versions(cluster, traffic={"v2": 0}, recovery_timeout=5)
    client = cluster.submit(LONG, 100)
    yield cluster.tokens(client, 5)
    old.kill()
    yield cluster.sleep(4.9)
    sent = len(client.output)
    assert client.output == client.expected(0)[:sent]
    yield cluster.done()
    assert (client.end.outcome, len(client.output)) == (Outcome.LENGTH, 100)
    assert (client.request.fingerprint, client.request.version) == ("weights-1", "v2")


@scripted
def test_a_stream_never_goes_on_under_another_card(cluster):
    (old,) = yield from cluster.start("mixed", recovery_timeout=5)
    client = cluster.submit(LONG, 100)
    yield cluster.tokens(client, 5)
    new = cluster.add_rank("mixed", weights=1)
    new.scheduler.identity = structs.replace(new.scheduler.identity, card_id="another")
    old.kill()
    yield cluster.settled()
    yield cluster.done()
    assert client.end.outcome is Outcome.NO_ROUTE
    assert client.output == client.expected(0)[: len(client.output)]


@scripted
def test_an_adapter_never_goes_on_with_another_base(cluster):
    cluster.add_router(recovery_timeout=5)
    old = add_rank_with_adapters(cluster, "mixed")
    yield cluster.until(lambda: "a" in cluster.router.dispatcher.registry.served, "the adapter is served")
    client = cluster.submit_work(TextWork(list(LONG), 100, lora="A"), "a")
    yield cluster.tokens(client, 5)
    add_rank_with_adapters(cluster, "mixed", weights=1)
    old.kill()
    yield cluster.done()
    assert (client.end.outcome, client.request.fingerprint) == (Outcome.NO_ROUTE, "weights-0")


@scripted
def test_work_that_is_taken_over_keeps_its_version_and_never_leaves_it(cluster):
    old, _ = yield from two_versions(cluster, traffic={"v2": 100}, recovery_timeout=5)
    dispatcher = cluster.router.dispatcher
    model = dispatcher.version_of(structs.replace(dispatcher.registry.served["text"], fingerprint="weights-0"))
    assert model.fingerprint == "weights-0"
    client = Client(cluster.router, "taken-over", model, TextWork(list(LONG), 100), 0, Origin())
    client.request.fingerprint = "weights-0"
    cluster.router.handle(lambda: dispatcher.submit([client.request], cluster.router.now))
    yield cluster.tokens(client, 5)
    old.kill()
    yield cluster.done(client)
    assert client.end.outcome is Outcome.NO_ROUTE


@scripted
def test_an_image_whose_weights_are_gone_begins_again_on_the_others(cluster):
    (old,) = yield from cluster.start("mixed", model="image", recovery_timeout=5)
    client = cluster.draw(steps=30)
    yield cluster.until(lambda: client.request_state.checkpoint_steps, "it has a checkpoint")
    cluster.add_rank("mixed", model="image", weights=1)
    old.kill()
    yield cluster.done()
    assert weights_of(client) == 1
