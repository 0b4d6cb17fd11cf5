"""Timelines, as the real dispatcher records them on a virtual clock."""

from itertools import pairwise

import pytest

from adapter.roles import Stage
from router.dispatch.timeline import MAX_PARTS, Timeline
from router.observe.history import History, add_up
from tests.scripted.runtime import scripted
from tests.scripted.toys import LONG


def main_parts(timeline):
    return [part for part in timeline.parts if part.name != "handoff"]


@scripted
def test_a_timeline_names_each_stages_rank_the_handoffs_and_the_recovery(cluster):
    prefill, *_ = yield from cluster.start("prefill", "decode", "decode")
    began, client = cluster.world.now, cluster.submit(LONG, 40)
    yield cluster.tokens(client, 10)
    timeline, victim = client.request_state.timeline, client.request.route[Stage.DECODE]
    cluster.ranks[victim].kill()
    yield cluster.done()
    heir = client.request.route[Stage.DECODE]

    assert [(part.name, part.rank, part.cause) for part in main_parts(timeline)] == [
        ("queue", None, None),
        ("prefill", prefill.id, None),
        ("decode", victim, None),
        ("recovery", victim, "crash"),
        ("prefill", prefill.id, None),
        ("decode", heir, None),
    ]
    handoffs = [part for part in timeline.parts if part.name == "handoff"]
    assert [(part.source, part.rank) for part in handoffs] == [(prefill.id, victim), (prefill.id, heir)]
    assert all(before.end == after.start for before, after in pairwise(main_parts(timeline)))
    assert timeline.first_token == pytest.approx(client.times[0] - began, abs=1e-5)
    assert timeline.current.end == pytest.approx(client.times[-1] - began, abs=1e-5)


@scripted
def test_an_images_parts_follow_each_other_with_no_overlap(cluster):
    yield from cluster.start("encode", "denoise", "vae")
    client = cluster.draw()
    yield cluster.until(lambda: client.request_state, "it is taken in")
    timeline = client.request_state.timeline
    yield cluster.done()
    names = [part.name for part in timeline.parts]
    assert names == ["queue", "encode", "handoff", "queue", "denoise", "handoff", "queue", "vae"]
    assert all(before.start <= before.end == after.start for before, after in pairwise(timeline.parts))


def test_a_request_that_is_preempted_for_ever_keeps_its_first_and_last_parts_only():
    timeline = Timeline(0.0)
    for second in range(1, 1000):
        timeline.turn("decode" if second % 2 else "recovery", second)
    assert len(timeline.parts) == MAX_PARTS
    assert (timeline.parts[0].start, timeline.parts[-1].start) == (0, 999)


@scripted
def test_the_history_puts_each_count_in_one_slot_and_forgets_old_slots(cluster):
    yield from cluster.start("prefill", "decode")
    history = History(cluster.router.dispatcher)
    for slot, tokens in ((1, 5), (2, 9)):
        yield cluster.done(cluster.submit(LONG, tokens))
        history.close(slot)
    counts = history.since(2)[2]["text"]
    assert (counts["tokens"], counts["requests"], counts["prompt"]) == (9, 1, len(LONG))
    assert sum(count for name, count in counts.items() if name.startswith("gap:")) == 8
    assert add_up([history.since(0), history.since(2)])[2]["text"]["tokens"] == 18
    history.close(1000)
    assert history.since(0) == {}
