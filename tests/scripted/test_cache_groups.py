"""Windows, latent vectors and recurrent states are handed off, reused, preempted and recovered like any other cache."""

import pytest

from adapter.cache_groups import Keeps
from adapter.handoff import Chunk
from adapter.roles import Role, Stage
from node.cache.task_cache import TEMPLATE_TOKENS
from node.scheduling.task import Phase
from node.text import pulls
from tests.scripted.runtime import scripted
from tests.scripted.toys import BLOCK_SIZE, CACHES, LONG, OTHER

every_cache = pytest.mark.parametrize("cache", CACHES)
moving_caches = pytest.mark.parametrize("cache", CACHES[2:])


def next_turn(client):
    return [*client.work.prompt, *(token.id for token in client.output), 1, 2, 3]


def computed(rank):
    return sum(row.count for step in rank.device.steps for row in step.rows)


@every_cache
@pytest.mark.parametrize("length", [1, 3, 4, 9, 16, 17, 100])
@scripted
def test_a_prompt_of_any_length_is_handed_off_and_computed_once(cluster, cache, length, monkeypatch):
    monkeypatch.setattr(pulls, "CHUNK_BYTES", 3 * 1024)  # chunks end inside blocks and states
    prefill, decode = yield from cluster.start("prefill", "decode", cache=cache, depth=2)
    client = cluster.submit(LONG[:length], 30)
    yield cluster.done()
    assert client.right
    assert (computed(prefill), computed(decode)) == (length, 29)


@moving_caches
@pytest.mark.parametrize("roles", [["mixed"], ["prefill", "decode"], ["prefill", "prefill", "decode", "decode"]])
@pytest.mark.parametrize("split", ["auto", "always"])
@scripted
def test_each_turn_of_a_conversation_reuses_all_but_the_last_block(cluster, cache, roles, split):
    yield from cluster.start(*roles, cache=cache, split=split, blocks=512)
    client = cluster.submit(LONG, 30)
    for length in (7, 41, 20):
        yield cluster.done()
        yield cluster.sleep(1)
        before, client = client, cluster.submit(next_turn(client), length)
        yield cluster.done()
        assert client.right
        assert client.request.cached_tokens >= len(before.work.prompt) + len(before.output) - BLOCK_SIZE


@moving_caches
@scripted
def test_the_next_turn_resumes_from_the_answer_however_soon_it_comes_and_however_fast_prefill_is(cluster, cache):
    prefill, _ = yield from cluster.start("prefill", "decode", cache=cache, blocks=512)
    prefill.scheduler.speeds[Stage.PREFILL] = 1e9
    yield cluster.until(
        lambda: cluster.rank_state(prefill).payload.speeds[Stage.PREFILL] == 1e9, "the router has heard"
    )
    yield cluster.done(before := cluster.submit(LONG, 30))
    yield cluster.done(client := cluster.submit(next_turn(before)))
    assert client.right
    assert client.request.cached_tokens >= len(LONG) + 30 - BLOCK_SIZE


@moving_caches
@pytest.mark.parametrize("survivor", [0, 1])
@scripted
def test_both_ranks_resume_a_turn_whose_template_dropped_the_prompts_end(cluster, cache, survivor):
    ranks = yield from cluster.start("prefill", "decode", cache=cache, blocks=512)
    cluster.submit(LONG, 60)
    yield cluster.done()
    ranks[1 - survivor].kill()
    ranks[survivor].handle(lambda: ranks[survivor].scheduler.set_role(Role.MIXED))
    yield cluster.sleep(1)
    client = cluster.submit(LONG[:-5] + OTHER[:20])
    yield cluster.done()
    assert client.right
    assert client.request.cached_tokens > len(LONG) - TEMPLATE_TOKENS - BLOCK_SIZE


@moving_caches
@scripted
def test_a_shared_system_prompt_hits_once_two_prompts_were_seen_to_part(cluster, cache):
    yield from cluster.start("mixed", cache=cache, blocks=512)
    for first in range(3):
        client = cluster.submit(LONG[:60] + OTHER[first : first + 40])
        yield cluster.done()
    assert client.right and client.request.cached_tokens == 60


@moving_caches
@scripted
def test_a_new_question_on_a_long_document_is_not_taken_for_a_short_prompt(cluster, cache):
    prefill, _ = yield from cluster.start(
        "prefill", "decode", cache=cache, split="auto", blocks=2048, page_seconds=1e-5
    )
    for first in range(2):
        client = cluster.submit(LONG * 3 + OTHER[first : first + 40])
        yield cluster.done()
        yield cluster.sleep(1)
    assert client.right
    assert computed(prefill) == 2 * len(client.work.prompt)  # no rank had a checkpoint where the two part


@moving_caches
@scripted
def test_prompts_that_arrive_together_compute_their_shared_head_at_most_twice(cluster, cache):
    yield from cluster.start("mixed", cache=cache, blocks=2048)
    clients = [cluster.submit(LONG[:60] + OTHER[first : first + 40]) for first in range(6)]
    yield cluster.done()
    assert all(client.right for client in clients)
    assert [client.request.cached_tokens for client in clients[2:]] == [60] * 4


@pytest.mark.parametrize("cache", ["window", "state"])
@scripted
def test_a_window_or_a_state_takes_no_more_pages_as_the_text_grows(cluster, cache):
    (rank,) = yield from cluster.start("mixed", cache=cache, blocks=63)
    client = cluster.submit(LONG * 4, 400)
    yield cluster.done()
    assert client.right and not cluster.retries("preempted")
    assert rank.scheduler.replicas.pools[0].total <= 15  # against the 200 blocks that its tokens fill


@moving_caches
@scripted
def test_a_handoff_carries_the_window_and_two_states_however_long_the_prompt_is(cluster, cache):
    prefill, _ = yield from cluster.start("prefill", "decode", cache=cache, blocks=256)
    tail = cluster.hold_next(Chunk, lambda chunk: chunk.tail)
    client = cluster.submit(LONG * 5 + [1])
    yield tail.caught
    groups = prefill.scheduler.identity.cache_groups[1:]
    blocks = [2 if group.keeps is Keeps.STATE else group.window // BLOCK_SIZE + 4 for group in groups]
    assert tail.message.last
    assert len(tail.message.blocks) <= sum(count * group.pages for count, group in zip(blocks, groups, strict=True))
    tail.deliver()
    yield cluster.done()
    assert client.right


@pytest.mark.parametrize("cache", ["latent", "windows and full", "hybrid", "everything"])
@pytest.mark.parametrize("depth", [1, 2])
@scripted
def test_a_preempted_request_resumes_with_the_same_text(cluster, cache, depth):
    yield from cluster.start("mixed", cache=cache, blocks=128, depth=depth)
    clients = [cluster.submit(prompt[:20], 450) for prompt in (LONG, OTHER, LONG[1:])]
    yield cluster.done()
    assert all(client.right for client in clients) and cluster.retries("preempted")


@every_cache
@scripted
def test_a_stream_goes_on_from_the_prefill_ranks_checkpoint_when_its_decode_rank_dies(cluster, cache):
    prefill, *decoders = yield from cluster.start("prefill", "decode", "decode", cache=cache)
    client = cluster.submit(LONG, 60)
    yield cluster.tokens(client, 20)
    next(rank for rank in decoders if cluster.task(rank, client)).kill()
    yield cluster.done()
    assert client.right and cluster.retries("crash") == 1
    assert computed(prefill) <= len(LONG) + 21 + TEMPLATE_TOKENS + BLOCK_SIZE


@moving_caches
@scripted
def test_a_tail_that_arrives_twice_is_copied_once(cluster, cache, monkeypatch):
    monkeypatch.setattr(pulls, "CHUNK_BYTES", 2 * 1024)
    yield from cluster.start("prefill", "decode", cache=cache)
    cluster.repeat_next(Chunk, lambda chunk: chunk.tail)
    client = cluster.submit(LONG)
    yield cluster.done()
    assert client.right and not cluster.retries("handoff")


@moving_caches
@scripted
def test_a_poller_that_counts_only_blocks_is_told_that_a_request_fits_only_if_it_does(cluster, cache):
    (rank,) = yield from cluster.start("mixed", cache=cache, blocks=40)
    first = cluster.submit(LONG, 50)
    yield cluster.phase(rank, first, Phase.RUNNING)
    while not first.end:
        payload = rank.core.payload()
        tokens = min(payload.block_num * payload.block_size, payload.max_input_token_num)
        assert payload.pages_for(tokens) <= rank.scheduler.replicas.pools[0].num_free
        assert payload.block_num < payload.max_block_num or not rank.scheduler.admitted
        yield
