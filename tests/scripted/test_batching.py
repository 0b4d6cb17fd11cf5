"""What the schedulers put in a step."""

from adapter.roles import Stage
from tests.scripted.runtime import scripted
from tests.scripted.toys import LONG, OTHER


@scripted
def test_a_long_prompt_is_chunked_around_the_streams_that_decode(cluster):
    (rank,) = yield from cluster.start("mixed")
    stream = cluster.submit([1, 2, 3], 30)
    yield cluster.tokens(stream, 2)
    long = cluster.submit(LONG, 1)
    yield cluster.done()
    shared = [step for step in rank.device.steps if any(row.work is long.work or row.count > 3 for row in step.rows)]
    assert [[row.count for row in step.rows] for step in shared] == [[1, 15]] * 6 + [[1, 10]]
    assert stream.right
    assert long.right


@scripted
def test_a_prefix_is_reused_only_under_the_same_salt(cluster):
    yield from cluster.start("mixed")
    clients = []
    for salt in ("ours", "ours", "theirs", ""):
        clients.append(cluster.submit(LONG, cache_salt=salt))
        yield cluster.done()
    assert [client.request.cached_tokens for client in clients] == [0, 96, 0, 0]
    assert all(client.right for client in clients)


@scripted
def test_an_answer_is_cached_for_the_next_turn(cluster):
    yield from cluster.start("mixed")
    first = cluster.submit(LONG, 21)
    yield cluster.done()
    second = cluster.submit(LONG + [token.id for token in first.output] + [1])
    yield cluster.done()
    assert second.request.cached_tokens == 120
    assert second.right


@scripted
def test_the_least_recently_used_prefix_is_evicted_from_its_tail(cluster):
    yield from cluster.start("mixed", blocks=40)
    for prompt in (LONG, OTHER, LONG):
        yield cluster.done(last := cluster.submit(prompt, 1))
    assert last.request.cached_tokens == 60
    assert last.right


@scripted
def test_images_with_unlike_step_counts_share_steps_and_a_new_one_joins_the_next(cluster):
    _, denoise, _ = yield from cluster.start("encode", "denoise", "vae")
    clients = [cluster.draw("a cat", steps=20, seed=1)]
    yield cluster.until(lambda: len(denoise.device.steps) == 3, "three steps are done")
    clients.append(cluster.draw("a dog", steps=5, seed=2))
    yield cluster.until(
        lambda: len(denoise.scheduler.waiting) or len(denoise.scheduler.admitted) == 2, "it has arrived"
    )
    arrived = len(denoise.device.steps)
    yield cluster.done()
    sizes = [len(step.rows) for step in denoise.device.steps]
    assert sizes == [1] * (arrived + 1) + [2] * 5 + [1] * (14 - arrived)
    assert all(client.right for client in clients)


@scripted
def test_a_large_image_does_not_hold_up_a_small_one(cluster):
    _, denoise, _ = yield from cluster.start("encode", "denoise", "vae", blocks=512)
    large, small = cluster.draw(size=1024, steps=10), cluster.draw(size=64, steps=40)
    yield cluster.done(small)
    # One large step takes longer than all the small ones together.
    assert sum(step.rows[0].work.width == 1024 for step in denoise.device.steps) <= 2
    yield cluster.done()
    assert large.right
    assert small.right


@scripted
def test_an_edit_visits_the_vae_rank_twice_and_a_mixed_rank_needs_no_handoff(cluster):
    *_, vae = yield from cluster.start("encode", "denoise", "vae")
    yield cluster.done(edit := cluster.draw(image=b""))
    assert [step.stage for step in vae.device.steps] == [Stage.VAE_ENCODE, Stage.VAE]
    for rank in list(cluster.ranks.values()):
        rank.kill()
    mixed = cluster.add_rank("mixed", model="image")
    yield cluster.settled()
    yield cluster.done(whole := cluster.draw(image=b""))
    assert set(whole.request.route.values()) == {mixed.id}
    assert edit.right
    assert whole.right
