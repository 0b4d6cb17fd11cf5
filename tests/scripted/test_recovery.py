"""Ranks that die, freeze, drain or break."""

import pytest

from adapter.messages import GetPayload, Output
from adapter.results import Preview
from adapter.roles import Stage
from node.scheduling.task import Phase
from router.dispatch.request_state import MAX_STRIKES
from router.ranks.monitor import HEARTBEAT_SECONDS
from router.request import Outcome, Refusal
from tests.scripted.runtime import scripted
from tests.scripted.toys import LONG, OTHER


def serving(cluster, client, stage):
    return cluster.ranks[client.request.route[stage]]


@scripted
def test_a_dead_prefill_ranks_requests_start_again_and_decode_stays_healthy(cluster):
    *_, decode = yield from cluster.start("prefill", "prefill", "decode")
    bystander = cluster.submit(OTHER, 100)
    yield cluster.tokens(bystander, 3)
    client = cluster.submit(LONG)
    yield cluster.phase(decode, client, Phase.PULLING)
    serving(cluster, client, Stage.PREFILL).kill()
    yield cluster.done()
    assert client.right
    assert bystander.right
    assert cluster.retries("crash") == 1


@scripted
def test_a_stream_resumes_from_its_token_ids_with_prompt_and_output_apart(cluster):
    yield from cluster.start("prefill", "decode", "decode")
    client = cluster.submit(LONG, 40, grammar="any", seed=5)
    yield cluster.tokens(client, 10)
    serving(cluster, client, Stage.DECODE).kill()
    yield cluster.until(lambda: client.request_state.attempts == 2, "it is tried again")
    assert (client.request_state.work.prompt, client.request_state.work.output) == (
        LONG,
        [token.id for token in client.output],
    )
    yield cluster.done()
    assert client.right
    assert client.request.cached_tokens == 0  # of the first attempt


@scripted
def test_a_restart_between_two_polls_is_noticed_by_its_boot_id(cluster):
    (rank,) = yield from cluster.start("mixed")
    client = cluster.submit(LONG, 100)
    yield cluster.tokens(client, 20)
    cluster.partition(cluster.router, rank)  # so that no hang-up is seen
    client.cancel()
    other = cluster.submit(OTHER)
    assert cluster.rank_state(rank).hints
    rank = cluster.restart(rank)
    cluster.cut.clear()
    yield cluster.settled()
    assert cluster.retries("crash") == 1
    assert not cluster.rank_state(rank).hints
    yield cluster.done()
    assert other.right


@scripted
def test_a_silent_rank_does_not_make_the_others_payloads_stale(cluster):
    slow, sound = yield from cluster.start("mixed", "mixed")
    cluster.submit([1], 2)
    client = cluster.submit([2], 400)
    yield cluster.done(cluster.clients[0])
    slow.freeze()
    while not client.end:
        yield
        assert cluster.router.now - cluster.rank_state(sound).updated < HEARTBEAT_SECONDS + 0.01
    assert cluster.rank_state(slow).state == "down"


@pytest.mark.parametrize("fault", ["freeze", "partition", "stuck"])
@scripted
def test_a_rank_that_wakes_after_its_work_has_moved_repeats_no_token(cluster, fault):
    yield from cluster.start("mixed", "mixed")
    client = cluster.submit(LONG, 400)
    yield cluster.tokens(client, 5)
    sleeper = serving(cluster, client, Stage.DECODE)
    if fault == "freeze":
        sleeper.freeze()
    elif fault == "partition":
        cluster.partition(cluster.router, sleeper)
    else:
        sleeper.core.step_is_hung = True
    yield cluster.until(lambda: serving(cluster, client, Stage.DECODE) is not sleeper, "it has moved", 4)
    sleeper.core.step_is_hung = False
    cluster.cut.clear()
    sleeper.thaw()
    yield cluster.done()
    assert client.right
    yield cluster.settled()


@scripted
def test_tokens_that_are_reordered_or_repeated_reach_the_client_once_and_in_order(cluster):
    yield from cluster.start("mixed")
    late = cluster.hold_next(Output, lambda output: output.position == 3)
    cluster.repeat_next(Output, lambda output: output.position == 8)
    client = cluster.submit(LONG, logprobs=0)  # so that each token is spelled out with its position
    yield cluster.arrival(Output, lambda output: output.position == 4)
    late.deliver()
    yield cluster.done()
    assert client.right


@scripted
def test_a_long_step_is_not_taken_for_a_freeze(cluster):
    _, denoise, _ = yield from cluster.start("encode", "denoise", "vae")
    denoise.device.slowness = 1000
    client = cluster.draw(steps=2)
    yield cluster.done()
    assert client.right
    assert len(denoise.device.steps) == 2


@scripted
def test_a_draining_rank_takes_nothing_new_and_moves_what_it_cannot_finish(cluster):
    (leaving,) = yield from cluster.start("mixed", blocks=300)
    short, long = cluster.submit(OTHER, 30), cluster.submit(LONG, 500)
    staying = cluster.add_rank("mixed", blocks=300)
    yield cluster.tokens(long, 1)
    leaving.handle(leaving.core.drain)
    new = cluster.submit(LONG[:9])
    yield cluster.done(short, new)
    leaving.handle(leaving.core.evict)
    yield cluster.done()
    assert [serving(cluster, client, Stage.DECODE) for client in (short, new, long)] == [leaving, staying, staying]
    assert all(client.right for client in (short, new, long))


@scripted
def test_drains_never_count_against_a_request(cluster):
    (rank,) = yield from cluster.start("mixed")
    client = cluster.submit(LONG, 100)
    for _ in range(15):
        yield cluster.phase(rank, client, Phase.RUNNING)
        rank.handle(rank.core.drain)
        rank.handle(rank.core.evict)
        rank = cluster.restart(rank)
    yield cluster.done()
    assert client.right


@scripted
def test_an_image_goes_on_from_its_last_checkpoint(cluster):
    _, *denoisers, _ = yield from cluster.start("encode", "denoise", "denoise", "vae")
    client = cluster.draw(steps=30, previews=1)
    first = serving(cluster, client, Stage.DENOISE)
    yield cluster.until(lambda: len(first.device.steps) == 22, "step 22 is done")
    first.kill()
    yield cluster.done()
    assert client.right
    assert sum(len(rank.device.steps) for rank in denoisers if rank is not first) == 10
    assert sum(isinstance(result, Preview) for result in client.results) == 1


@pytest.mark.parametrize("dies", ["prefill", "decode"])
@scripted
def test_with_no_rank_of_a_role_left_the_other_role_takes_its_stage(cluster, dies):
    prefill, decode = yield from cluster.start("prefill", "decode", split="auto")
    client = cluster.submit(LONG + OTHER)
    yield cluster.phase(decode, client, Phase.PULLING)
    (prefill if dies == "prefill" else decode).kill()
    yield cluster.done()
    assert client.right
    assert len(set(client.request.route.values())) == 1


@scripted
def test_a_request_waits_for_a_restart_up_to_the_limit(cluster):
    _, decode = yield from cluster.start("prefill", "decode", recovery_timeout=20)
    decode.kill()
    yield cluster.sleep(1)
    patient = cluster.submit(LONG)
    yield cluster.sleep(15)
    decode = cluster.restart(decode)
    yield cluster.done()
    assert patient.right
    decode.kill()
    is_hopeless = cluster.submit(LONG)
    yield cluster.done()
    assert is_hopeless.end.outcome is Outcome.NO_ROUTE
    with pytest.raises(Refusal, match="no decode rank is ready"):
        cluster.submit(LONG)


@pytest.mark.parametrize("harm", ["raises", "kills"])
@scripted
def test_a_request_that_breaks_every_rank_fails_alone(cluster, harm):
    (rank,) = yield from cluster.start("mixed", blocks=400)
    breaks = []

    def arm(rank):
        def before_step(step):
            if any(row.work.prompt == [13] for row in step.rows):
                breaks.append(step)
                if harm == "kills":
                    rank.kill()
                    cluster.partition(rank, cluster.router)
                    cluster.world.after(1, lambda: (cluster.cut.clear(), arm(cluster.restart(rank))))
                raise MemoryError

        rank.device.before_step = before_step

    arm(rank)
    bystanders = [cluster.submit(LONG[start : start + 4], 60) for start in range(5)]
    poison = cluster.submit([13])
    yield cluster.done()
    assert poison.end.outcome is Outcome.FAILED
    assert len(breaks) == MAX_STRIKES
    assert all(client.right for client in bystanders)


@scripted
def test_a_lost_poll_costs_nothing(cluster):
    yield from cluster.start("mixed")
    lost = cluster.hold_next(GetPayload)
    client = cluster.submit(LONG, 200)
    yield lost.caught
    yield cluster.tokens(client, 199)
    assert client.request_state.attempts == 1


@scripted
def test_a_model_whose_ranks_have_left_for_good_is_no_longer_listed(cluster):
    (rank,) = yield from cluster.start("mixed", recovery_timeout=5)
    rank.kill()
    cluster.router.handle(lambda: cluster.router.dispatcher.monitor.remove(rank.address))
    yield cluster.sleep(4)
    assert "text" in cluster.router.dispatcher.registry.models
    yield cluster.sleep(2)
    assert not cluster.router.dispatcher.registry.models
    cluster.restart(rank)
    yield cluster.settled()
    yield cluster.done(cluster.submit(LONG))
    assert cluster.clients[0].right


@scripted
def test_an_orchestrated_router_serves_although_it_starts_while_a_role_is_away(cluster):
    cluster.add_router(split="auto").dispatcher.registry.orchestrated = True
    cluster.add_rank("decode")
    yield cluster.settled()
    yield cluster.done(client := cluster.submit(LONG * 2))
    assert client.right
