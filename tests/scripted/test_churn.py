"""Ranks and models come and go for as long as a cluster runs, so nothing may be kept for each of them."""

from msgspec import structs

from tests.scripted.runtime import scripted


def retire(cluster, rank):
    cluster.ranks.pop(rank.id).kill()
    cluster.router.handle(lambda: cluster.router.dispatcher.monitor.remove(rank.address))


@scripted
def test_a_rank_remembers_the_transports_of_only_its_latest_peers(cluster):
    (decode,) = yield from cluster.start("decode")
    sizes = []
    for number in range(60):
        prefill = cluster.add_rank("prefill", name=f"prefill-{number}")
        yield cluster.settled()
        yield cluster.done(cluster.submit([number % 50] * 9, 3))
        transports = decode.core.payload().transports
        assert transports[prefill.id] == "virtual"
        sizes.append(len(transports))
        retire(cluster, prefill)
    assert sizes[-1] == sizes[40]


@scripted
def test_a_router_keeps_only_the_cards_that_are_in_use(cluster):
    (rank,) = yield from cluster.start("mixed")
    for number in range(5):
        rank = cluster.restart(rank)
        rank.scheduler.identity = structs.replace(rank.scheduler.identity, card_id=f"template-{number}")
        yield cluster.settled()
    monitor = cluster.router.dispatcher.monitor
    assert monitor.registry.cards.keys() == {"template-4"}
    assert not monitor._cards_asked


@scripted
def test_a_router_keeps_no_queue_or_card_for_a_model_that_has_gone(cluster):
    dispatcher = cluster.add_router(recovery_timeout=1, policy="round-robin").dispatcher
    rank = cluster.add_rank("mixed")
    yield cluster.settled()
    yield cluster.done(cluster.submit([1], 2))
    retire(cluster, rank)
    yield cluster.until(lambda: not dispatcher.registry.models, "the model is forgotten")
    assert not (dispatcher.registry.cards or dispatcher.queues or dispatcher._placer._turns)
