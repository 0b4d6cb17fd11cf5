"""Handoffs that go well, are refused, or come late."""

import logging

import pytest

from adapter.handoff import Chunk, Pull, Release, Verdict
from adapter.messages import Offered, Reason, Returned, Submit
from adapter.roles import Stage
from node.scheduling.task import Phase
from router.request import Outcome, Refusal
from tests.scripted.runtime import scripted
from tests.scripted.toys import LONG, OTHER


def prompt_tokens(rank):
    rows = (row for step in rank.device.steps for row in step.rows)
    return sum(row.count for row in rows if row.start < len(row.work.prompt))


@pytest.mark.parametrize("depth", [1, 2])
@scripted
def test_chunks_move_while_prefill_runs_and_decode_computes_no_prompt(cluster, depth):
    prefill, decode = yield from cluster.start("prefill", "decode", depth=depth)
    client = cluster.submit(LONG)
    yield cluster.arrival(Chunk)
    assert cluster.task(prefill, client).phase is Phase.RUNNING
    yield cluster.done()
    assert client.right
    assert (prompt_tokens(prefill), prompt_tokens(decode)) == (len(LONG), 0)
    assert client.request.cached_tokens == 0


@scripted
def test_decode_knows_before_the_first_chunk_which_blocks_it_will_fill(cluster):
    _, decode = yield from cluster.start("prefill", "decode")
    yield cluster.done(cluster.submit(LONG))
    handoff, awaited, filled = decode.core.handoff, [], []
    pull, copied = handoff._pull, handoff.copied
    handoff._pull = lambda *given: (pull(*given), awaited.append(handoff.effects[-1].awaited))
    handoff.copied = lambda copy, *rest: (filled.extend(copy.into), copied(copy, *rest))
    yield cluster.done(cluster.submit(LONG[:40] + OTHER))
    assert awaited[0] == filled != [] and not any(awaited[1:])


@scripted
def test_decode_pulls_only_the_blocks_that_it_lacks(cluster):
    yield from cluster.start("prefill", "decode")
    yield cluster.done(cluster.submit(LONG))
    pull = cluster.repeat_next(Pull)
    client = cluster.submit(LONG[:80] + OTHER[:10])
    yield cluster.done()
    assert client.right
    assert pull.message.start * 4 == client.request.cached_tokens == 80


@scripted
def test_a_request_that_decode_turns_down_goes_elsewhere(cluster):
    prefill, *decodes = yield from cluster.start("prefill", "decode", "decode")
    submit = cluster.hold_next(Submit, lambda order: order.source)
    client = cluster.submit(LONG)
    yield submit.caught
    (first,) = (rank for rank in decodes if rank.address == submit.envelope.receiver)
    first.scheduler.slots = 0  # as if another router had filled it since the last poll
    refusal = cluster.arrival(Returned, lambda event: event.reason is Reason.REFUSED)
    submit.deliver()
    yield refusal
    yield cluster.done()
    assert client.right
    assert client.request.route[Stage.DECODE] != first.id
    assert not prefill.scheduler.tasks


@scripted
def test_a_late_chunk_never_reaches_the_next_owner(cluster):
    _, decode = yield from cluster.start("prefill", "decode", blocks=32)
    late = cluster.hold_next(Chunk)
    first = cluster.submit(LONG)
    yield late.caught
    first.cancel()
    second = cluster.submit(OTHER)
    yield cluster.phase(decode, second, Phase.RUNNING)
    late.deliver()
    yield cluster.done()
    assert second.right


@scripted
def test_blocks_that_were_read_after_their_sender_let_go_are_never_used(cluster):
    prefill, decode = yield from cluster.start("prefill", "decode", blocks=32)
    other = cluster.add_router(split="always")
    yield cluster.settled()
    late = cluster.hold_next(Chunk, lambda chunk: chunk.last)
    first = cluster.submit(LONG, router=cluster.routers[0])
    yield late.caught
    cluster.partition(cluster.routers[0], prefill)
    prefill.handle(lambda: prefill.scheduler.abort(cluster.task(prefill, first)))  # as when its lease runs out
    second = cluster.submit(OTHER + OTHER[:27], 1, router=other)
    yield cluster.done(second)
    late.deliver()
    yield cluster.arrival(Verdict, lambda verdict: not verdict.held)
    assert not cluster.task(decode, first)
    cluster.cut.clear()
    yield cluster.done()
    assert first.right
    assert second.right


@scripted
def test_a_pull_for_a_handoff_that_was_freed_is_computed_again(cluster):
    prefill, _ = yield from cluster.start("prefill", "decode", blocks=32)
    pull = cluster.hold_next(Pull)
    client = cluster.submit(LONG)
    yield pull.caught
    prefill = cluster.restart(prefill)
    yield cluster.done()
    other = cluster.submit(OTHER)
    yield cluster.phase(prefill, other, Phase.RUNNING)
    denial = cluster.arrival(Verdict, lambda verdict: verdict.task == pull.message.task and not verdict.held)
    pull.deliver()
    yield denial
    yield cluster.done()
    assert client.right
    assert other.right


@scripted
def test_a_stranger_without_the_attempts_key_gets_nothing(cluster):
    prefill, decode = yield from cluster.start("prefill", "decode")
    pull = cluster.hold_next(Pull)
    client = cluster.submit(LONG)
    yield cluster.phase(prefill, client, Phase.HOLDING)
    task, boot = pull.message.task, pull.message.boot_id
    prefill.core.handoff.on_ask((b"stranger",), Pull(task, boot, b"guess", 0), 0)
    prefill.core.handoff.on_ask((b"stranger",), Release(task, boot, b""), 0)
    assert [effect.answer for effect in prefill.core.handoff.effects] == [Verdict(task, held=False)] * 2
    pull.deliver()
    yield cluster.done()
    assert client.right
    assert client.request.route[Stage.DECODE] == decode.id


@pytest.mark.parametrize("kind", [Submit, Offered, Pull, Chunk, Release, Verdict])
@pytest.mark.parametrize("mishap", ["hold_next", "repeat_next"])
@scripted
def test_any_one_message_may_be_lost_or_repeated(cluster, kind, mishap):
    yield from cluster.start("prefill", "decode")
    trap = getattr(cluster, mishap)(kind)
    client = cluster.submit(LONG)
    yield cluster.done()
    assert trap.envelope
    assert client.right


@scripted
def test_a_pair_whose_handoff_failed_is_avoided_and_then_tried_again(cluster):
    prefill, near, far = yield from cluster.start("prefill", "decode", "decode")
    far.scheduler.speeds[Stage.DECODE] = 10.0
    far.device.slowness = 10
    yield cluster.sleep(0.1)
    cluster.partition(prefill, near)
    unlucky = cluster.submit(LONG, 5)
    yield cluster.done()
    assert unlucky.right
    assert (cluster.retries("handoff"), unlucky.request.route[Stage.DECODE]) == (1, far.id)
    cluster.cut.clear()
    yield cluster.sleep(3)
    later = cluster.submit(OTHER)
    yield cluster.done()
    assert later.request.route[Stage.DECODE] == near.id


@scripted
def test_ranks_that_can_never_reach_each_other_fail_the_request_with_the_cause(cluster):
    cluster.partition(*(yield from cluster.start("prefill", "decode")))
    client = cluster.submit(LONG, 100)
    yield cluster.done()
    assert client.end.outcome is Outcome.FAILED
    assert "has not answered" in client.end.message


@pytest.mark.parametrize(("difference", "word"), [({"weights": 1}, "weights"), ({"layout": "other"}, "cache layout")])
@scripted
def test_ranks_that_differ_are_never_paired_and_the_log_says_why(cluster, caplog, difference, word):
    (prefill,) = yield from cluster.start("prefill")
    with caplog.at_level(logging.WARNING, "baton"):
        cluster.add_rank("decode", **difference)
        yield cluster.settled()
    with pytest.raises(Refusal, match="no ready ranks fit together"):
        cluster.submit(LONG)
    assert word in cluster.router.dispatcher.registry.notes[cluster.rank_state(prefill)]
    assert word in caplog.text


@scripted
def test_one_token_needs_no_handoff(cluster):
    _, decode = yield from cluster.start("prefill", "decode")
    client = cluster.submit(LONG, 1)
    yield cluster.done()
    assert client.right
    assert decode.device.memory == [[None] * 4] * 128


@scripted
def test_a_first_token_that_ends_the_text_leaves_no_handoff_waiting(cluster):
    ranks = yield from cluster.start("prefill", "decode")
    client = cluster.submit(LONG, stop_tokens=list(range(50)))
    yield cluster.done()
    assert (len(client.output), client.end.outcome, client.right) == (1, Outcome.STOP, True)
    yield cluster.until(lambda: not any(rank.scheduler.tasks for rank in ranks), "both ranks are free", 0.05)


@scripted
def test_several_choices_all_end_and_each_first_token_has_its_score(cluster):
    prefill, _ = yield from cluster.start("prefill", "decode", blocks=256)
    choices = [cluster.submit(LONG, seed=seed, logprobs=0) for seed in range(4)]
    yield cluster.done()
    assert all(choice.right and choice.output[0].score for choice in choices)
    assert prompt_tokens(prefill) == len(LONG) + 3 * 4  # the prompt once, and its last block for each other choice


@scripted
def test_decode_that_runs_out_of_blocks_preempts_and_every_request_resumes(cluster):
    yield from cluster.start("prefill", "decode", blocks=80)
    clients = [cluster.submit(LONG[start : start + 30], 250) for start in range(4)]
    yield cluster.done()
    assert cluster.retries("preempted") > 0
    assert all(client.right for client in clients)


@scripted
def test_two_nearly_full_ranks_that_prefill_for_each_other_both_go_on(cluster):
    one, other = yield from cluster.start("prefill", "decode", blocks=34)
    straight, crossed = cluster.router, cluster.add_router(split="always")
    yield cluster.settled()
    first = cluster.submit(LONG, router=straight)
    yield cluster.arrival(Submit)
    straight.freeze()  # so it still believes in the old roles
    one.scheduler.set_role(other.scheduler.identity.splitwise_role)
    other.scheduler.set_role(Stage.PREFILL.role)
    rank = crossed.dispatcher.registry.ranks[other.address]
    yield cluster.until(lambda: rank.payload.splitwise_role == "prefill", "the second router sees the new roles")
    second = cluster.submit(OTHER, router=crossed)
    straight.thaw()
    yield cluster.done()
    assert first.right
    assert second.right


@scripted
def test_the_limit_on_a_request_is_what_an_empty_rank_can_hold(cluster):
    yield from cluster.start("prefill", "decode", blocks=30)
    assert cluster.router.dispatcher.registry.models["text"].max_tokens == 120
    client = cluster.submit(LONG, 20)
    yield cluster.done()
    assert client.right


@pytest.mark.parametrize("policy", ["predicted", "least-loaded", "round-robin"])
@scripted
def test_requests_wait_for_a_rank_that_can_be_reached(cluster, policy):
    prefill, cut_off, _ = yield from cluster.start("prefill", "decode", "decode", policy=policy, slots=1)
    cluster.partition(prefill, cut_off)
    clients = [cluster.submit([first, *LONG], 300) for first in range(4)]
    yield cluster.done()
    assert all(client.right for client in clients)
