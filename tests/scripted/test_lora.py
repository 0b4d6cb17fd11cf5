"""LoRA adapters: slots, placement, prefixes, and how changes reach every rank and router."""

import random

import pytest
from msgspec import structs

from adapter.lora import MAX_LORAS, Lora, Turn
from adapter.messages import Claim, LoadLora, Reply, Submit, UnloadLora
from adapter.work import TextWork
from node.rank.core import RankCore
from node.rank.lora_catalog import MAX_RETIRED, LoraCatalog
from node.scheduling.lora_slots import LoraSlots
from router.ranks.loras import RETRY_SECONDS
from router.request import Outcome, Refusal
from tests.scripted.runtime import scripted
from tests.scripted.toys import LONG, OTHER, text_reference


def add_rank(cluster, role, names="ab", *, lora_slots=2, **options):
    """An adapter's digest is its name in capitals. A row's tokens depend on what its slot holds as the step runs."""
    rank = cluster.add_rank(role, **options)
    rank.scheduler.identity = structs.replace(rank.scheduler.identity, max_loras=lora_slots)
    rank.scheduler.loras = LoraSlots(lora_slots)
    catalog = LoraCatalog([Lora(name, name.upper(), "flag") for name in names], takes_loads=True)
    rank.core = RankCore(rank.scheduler, catalog, rank.core.tiers)
    rank.paged, rank.unreadable, rank.asked, in_slots = [], set(), [], {}
    paged_in, run_row, receive = rank.core.paged_in, rank.device._run_row, rank.receive

    def note_paging(slot, problem):
        in_slots[slot.number] = slot.digest
        rank.paged.append(slot.digest)
        paged_in(slot, problem)

    def run_with_adapter(step, row):
        slot = getattr(step, "lora", getattr(row, "lora", None))  # an image step has one for all its rows
        rank.device.weights = 0 if slot is None else in_slots.get(slot)
        return run_row(step, row)

    def take_changes(sender, message, data):
        if isinstance(message, LoadLora):
            rank.asked.append(message.lora.name)
            if message.lora.source in rank.unreadable:
                return cluster.world.send(rank.address, sender, Reply(message.task_id, error="There is no folder."))
            rank.core.change_catalog(message.lora)
        elif isinstance(message, UnloadLora):
            rank.core.change_catalog(Lora(message.name, revision=message.revision))
        receive(sender, message, data)

    rank.core.paged_in, rank.device._run_row, rank.receive = note_paging, run_with_adapter, take_changes
    return rank


def served(router):
    return {name: model.lora for name, model in router.dispatcher.registry.served.items() if model.lora}


def ask(cluster, name, prompt=LONG, max_tokens=20, router=None):
    digest = served(cluster.router).get(name, "")
    client = cluster.submit_work(TextWork(list(prompt), max_tokens, lora=digest), name, router)
    client.expected = lambda: text_reference(client.work, digest or 0)
    return client


def change(rank, lora):
    """As an admin's request does through any router."""
    rank.handle(lambda: rank.core.change_catalog(lora))


def has(cluster, rank, name, digest):
    return cluster.until(
        lambda: cluster.rank_state(rank).loras.get(name, Lora(name)).digest == digest, "it has changed"
    )


@scripted
def test_adapters_share_steps_and_never_prefixes(cluster):
    ranks = [add_rank(cluster, role) for role in ("prefill", "decode")]
    yield from cluster.start()
    first = []
    for name in ("a", "b", "text"):
        first.append(ask(cluster, name))
        yield cluster.done()
    again = [ask(cluster, name) for name in ("a", "b", "text")]
    yield cluster.done()
    assert all(client.right for client in first + again)
    assert [client.request.cached_tokens for client in first + again] == [0, 0, 0, 96, 96, 96]
    assert any({row.lora for row in step.rows} == {0, 1, None} for step in ranks[1].device.steps)


@scripted
def test_the_least_recently_used_adapter_gives_up_its_slot(cluster):
    rank = add_rank(cluster, "mixed", "abc")
    yield from cluster.start()
    for name in "abacab":
        client = ask(cluster, name)
        yield cluster.done()
        assert client.right
    assert rank.paged == list("ABCB")


@scripted
def test_placement_prefers_the_rank_that_has_the_adapter_loaded(cluster):
    ranks = [add_rank(cluster, "mixed", "abc") for _ in range(3)]
    yield from cluster.start()
    for name in "abc":
        ask(cluster, name, OTHER, 100)
    yield cluster.done()
    for turn, name in enumerate("cbacab"):
        ask(cluster, name, LONG[turn + 1 :])
        yield cluster.done()
    assert sorted(rank.paged for rank in ranks) == [["A"], ["B"], ["C"]]


@scripted
def test_a_wait_for_a_slot_holds_up_no_base_request_and_ends_under_steady_load(cluster):
    add_rank(cluster, "mixed", lora_slots=1)
    yield from cluster.start(first_token_target=0.5)
    ask(cluster, "a", LONG[:8], 40)
    waiting, plain = ask(cluster, "b", LONG[:8]), ask(cluster, "text", LONG[:8], 2)
    yield cluster.done(plain)
    assert not waiting.results
    for _ in range(15):  # each begins before the last has ended
        ask(cluster, "a", LONG[:8], 40)
        yield cluster.sleep(0.2)
    assert waiting.end
    yield cluster.done()
    assert all(client.right for client in cluster.clients)


@pytest.mark.parametrize("roles", [["mixed"], ["prefill", "decode"]])
@scripted
def test_a_wait_for_a_slot_ends_though_another_router_feeds_its_holder(cluster, roles):
    for role in roles:
        add_rank(cluster, role, "abc")
    cluster.add_router(split="always", first_token_target=0.3)
    yield from cluster.start(first_token_target=0.3)
    waiting = None
    for _ in range(8):  # each begins before the last has ended
        for name in "ab":
            ask(cluster, name, LONG[:8], 30)
        yield cluster.sleep(0.2)
        waiting = waiting or ask(cluster, "c", LONG[:8], 2, router=cluster.routers[0])
    assert waiting.end
    yield cluster.done()
    assert all(client.right for client in cluster.clients)


@scripted
def test_routers_that_wait_for_the_same_slots_take_them_in_one_order(cluster):
    prefill, _ = (add_rank(cluster, role, "abc", lora_slots=1) for role in ("prefill", "decode"))
    slow = cluster.add_router(split="always", first_token_target=0.1)
    yield from cluster.start(first_token_target=0.1)
    yield cluster.tokens(ask(cluster, "a", LONG[:8], 80), 5)
    cluster.weather = lambda envelope, seconds: [
        seconds + 0.1 * ((envelope.sender, envelope.receiver) == (slow.address, prefill.address))
    ]
    ask(cluster, "b", router=slow)
    yield cluster.sleep(0.05)
    ask(cluster, "c")
    yield cluster.done(seconds=5)
    assert all(client.right for client in cluster.clients)


@scripted
def test_a_request_that_is_cancelled_gives_up_its_turn(cluster):
    rank = add_rank(cluster, "mixed", lora_slots=1)
    yield from cluster.start(first_token_target=0.1)
    running, waiting = ask(cluster, "a", LONG[:8], 100), ask(cluster, "b")
    yield cluster.until(lambda: cluster.rank_state(rank).payload.closing_lora == "A", "it is the turn of b")
    waiting.cancel()
    yield cluster.done(ask(cluster, "a", LONG[:8], 2))
    assert not running.end


@scripted
def test_a_poll_meant_for_an_earlier_boot_keeps_no_slot_free(cluster):
    rank = add_rank(cluster, "mixed")
    yield from cluster.start()
    rank.core.on_claim((b"gone",), "1", Claim("earlier", lora_turn=Turn(0.0, "A")), rank.now)
    assert not rank.core.payload().held_loras


@scripted
def test_ranks_without_the_adapter_never_get_its_work(cluster):
    others = [cluster.add_rank("decode"), add_rank(cluster, "decode", "b"), cluster.add_rank("prefill")]
    traps = [cluster.hold_next(Submit, lambda order: order.work.lora == "A", receiver=rank) for rank in others]
    add_rank(cluster, "prefill")
    yield from cluster.start(recovery_timeout=0)
    with pytest.raises(Refusal, match="Too few ready ranks of text have the adapter a"):
        ask(cluster, "a")
    add_rank(cluster, "decode")
    yield cluster.settled()
    clients = [ask(cluster, "a", LONG[start:]) for start in range(6)]
    yield cluster.done()
    assert all(client.right for client in clients) and not any(trap.envelope for trap in traps)


@scripted
def test_a_change_reaches_every_router_and_the_ranks_that_start_later(cluster):
    first, second = add_rank(cluster, "prefill"), add_rank(cluster, "decode")
    other = cluster.add_router()
    yield from cluster.start()
    change(first, Lora("new", "N", "folder", 5))
    change(first, Lora("a", revision=6))
    yield has(cluster, second, "a", "")
    first.kill(), second.kill()
    later = [add_rank(cluster, role, name=rank.id) for rank, role in ((first, "prefill"), (second, "decode"))]
    yield cluster.settled()
    client = ask(cluster, "new")
    yield cluster.done()
    assert client.right and served(other) == served(cluster.router) == {"b": "B", "new": "N"}
    assert [rank.core.catalog.by_name["a"].digest for rank in later] == ["", ""]


@scripted
def test_a_request_keeps_its_adapter_through_a_replacement_and_a_kill(cluster):
    ranks = [add_rank(cluster, "mixed") for _ in range(2)]
    yield from cluster.start()
    old = ask(cluster, "a", max_tokens=100)
    yield cluster.tokens(old, 5)
    runner, spare = sorted(ranks, key=lambda rank: not cluster.task(rank, old))
    change(runner, Lora("a", "A2", "folder", 1))
    yield has(cluster, spare, "a", "A2")
    runner.kill()
    new = ask(cluster, "a")
    yield cluster.done()
    assert old.right and new.right and (new.work.lora, new.request.cached_tokens) == ("A2", 0)


@scripted
def test_a_request_whose_adapter_is_gone_says_so(cluster):
    rank = add_rank(cluster, "mixed", lora_slots=1)
    yield from cluster.start()
    running, waiting = ask(cluster, "a", max_tokens=100), ask(cluster, "b")
    for revision in range(1, MAX_RETIRED + 2):
        change(rank, Lora("b", f"B{revision}", "folder", revision))
    yield cluster.done()
    assert running.right and waiting.end.outcome is Outcome.INVALID and "b has been replaced" in waiting.end.message


@scripted
def test_a_rank_that_refuses_a_load_is_asked_again_later(cluster):
    first, second = add_rank(cluster, "mixed"), add_rank(cluster, "mixed")
    second.unreadable.add("folder")
    yield from cluster.start()
    change(first, Lora("new", "N", "folder", 1))
    yield cluster.sleep(RETRY_SECONDS - 1)
    directory = cluster.router.dispatcher.registry.loras
    assert second.asked == ["new"] and directory.refusals(cluster.rank_state(second)) == {"new": "There is no folder."}
    second.unreadable.clear()
    yield has(cluster, second, "new", "N")
    assert not directory.refusals(cluster.rank_state(second))


@scripted
def test_a_change_to_one_name_has_no_rank_read_the_others_again(cluster):
    first, second = add_rank(cluster, "mixed"), add_rank(cluster, "mixed")
    second.unreadable.add("lost")
    yield from cluster.start()
    change(first, Lora("x", "X", "lost", 1))
    for name in "yz":
        change(first, Lora(name, name.upper(), "folder", 2))
        yield has(cluster, second, name, name.upper())
    assert second.asked.count("x") == 1


@scripted
def test_a_name_keeps_its_weights_until_the_new_ones_have_a_route(cluster):
    prefill, decode = add_rank(cluster, "prefill"), add_rank(cluster, "decode")
    yield from cluster.start()
    slow = cluster.hold_next(LoadLora, receiver=decode)
    change(prefill, Lora("a", "A2", "folder", 1))
    yield slow.caught
    yield cluster.done(old := ask(cluster, "a"), seconds=1)
    slow.deliver()
    yield has(cluster, decode, "a", "A2")
    assert old.right and served(cluster.router)["a"] == "A2"


@scripted
def test_an_unloaded_name_goes_even_while_its_base_has_no_route(cluster):
    prefill, decode = add_rank(cluster, "prefill"), add_rank(cluster, "decode")
    yield from cluster.start()
    decode.kill()
    yield cluster.settled()
    change(prefill, Lora("a", revision=1))
    yield has(cluster, prefill, "a", "")
    assert served(cluster.router) == {"b": "B"}


@scripted
def test_loads_lapse_when_the_nodes_are_replaced_by_ones_that_take_none(cluster):
    old = add_rank(cluster, "mixed")
    yield from cluster.start()
    change(old, Lora("a", "A2", "folder", 1)), change(old, Lora("new", "N", "folder", 2))
    yield has(cluster, old, "new", "N")
    old.kill()
    new = add_rank(cluster, "mixed", name=old.id)
    new.core = RankCore(new.scheduler, LoraCatalog([Lora("a", "A3", "flag")]))
    yield cluster.settled()
    assert served(cluster.router) == {"a": "A3"}


@scripted
def test_routers_agree_on_a_name_that_two_bases_give_an_adapter(cluster, caplog):
    ranks = [add_rank(cluster, "mixed") for _ in range(2)]
    ranks[1].scheduler.identity = structs.replace(ranks[1].scheduler.identity, model="other")
    yield from cluster.start()
    cluster.ranks = dict(reversed(cluster.ranks.items()))
    cluster.add_router()
    yield cluster.settled()
    assert [router.dispatcher.registry.served["a"].base for router in cluster.routers] == ["other"] * 2
    assert "the adapter a of text is not served" in caplog.text


def test_a_catalog_keeps_the_weights_that_lost_their_names_last():
    catalog = LoraCatalog(takes_loads=True)
    digests = ["A", *map(str, range(MAX_RETIRED - 1)), "A", "B", "C"]
    for revision, digest in enumerate(digests, 1):
        catalog.apply(Lora("name", digest, "folder", revision))
    assert "A" in catalog.digests and "0" not in catalog.digests


def test_a_full_catalog_takes_a_replacement_and_has_room_after_one_unloading():
    catalog = LoraCatalog(Lora(str(number), f"D{number}") for number in range(MAX_LORAS))
    assert catalog.has_room_for("0") and not catalog.has_room_for("new")
    catalog.apply(Lora("0", revision=1))
    assert catalog.has_room_for("new")


@scripted
def test_a_failed_paging_frees_its_slot_and_the_request_tries_again(cluster):
    rank = add_rank(cluster, "mixed")
    paged_in, problems = rank.core.paged_in, ["out of memory"]
    rank.core.paged_in = lambda slot, _: paged_in(slot, problems.pop() if problems else None)
    yield from cluster.start()
    client = ask(cluster, "a")
    yield cluster.done()
    assert client.right and cluster.retries("error") == 1


@pytest.mark.parametrize("seed", range(6))
@scripted
def test_more_adapters_than_slots_under_cancels_kills_and_speculation(cluster, seed):
    rng, options = (
        random.Random(seed),
        {"blocks": 96, "depth": 1 + seed % 2, "speculate": ("off", "reckless")[seed // 3]},
    )
    ranks = [add_rank(cluster, role, "abcde", **options) for role in ("prefill", "decode", "decode")]
    cluster.add_router()
    yield from cluster.start(split=rng.choice(["auto", "always"]), first_token_target=rng.choice([0.02, 2]))
    for turn in range(24):
        cluster.routers.reverse()
        client = ask(cluster, rng.choice([*"abcde", "text"]), LONG[: rng.randrange(4, 80)], rng.randrange(1, 40))
        yield cluster.sleep(rng.random() / 50)
        if rng.random() < 0.15:
            client.cancel()
        if turn == 12:
            ranks[2].kill()
    yield cluster.done()
    assert all(client.right or client.end.outcome is Outcome.CANCELLED for client in cluster.clients)
