from msgspec.structs import replace

from adapter.messages import Submit
from adapter.results import Progress
from adapter.roles import Stage
from adapter.work import Clip, ImageWork
from tests.scripted.runtime import scripted


def film(cluster, *, frames=17, steps=30, **fields):
    return cluster.submit_work(ImageWork("a kite", 64, 64, steps, 0, clip=Clip(frames, 16), **fields), "video")


def start(cluster):
    return cluster.start("encode", "denoise", "vae", model="video")


def shares(client, stage):
    return [each.share for each in client.results if isinstance(each, Progress) and each.stage is stage]


@scripted
def test_a_video_reports_each_step_and_each_piece_that_is_decoded(cluster):
    yield from start(cluster)
    client = film(cluster, steps=4)
    yield cluster.done()
    assert client.right
    assert (shares(client, Stage.DENOISE), shares(client, Stage.VAE)) == ([0, 0.25, 0.5, 0.75], [0, 0.2, 0.4, 0.6, 0.8])


@scripted
def test_short_videos_pass_a_long_one_in_either_stage(cluster):
    yield from start(cluster)
    long = film(cluster, frames=161, steps=100)
    yield cluster.until(lambda: shares(long, Stage.DENOISE), "it denoises")
    same_size = film(cluster, frames=161, steps=2)
    yield cluster.until(lambda: shares(same_size, Stage.VAE), "the second is decoded")
    short = film(cluster, frames=5, steps=2)
    yield cluster.until(lambda: short.end, "the third has ended")
    assert max(shares(long, Stage.DENOISE)) < 0.5 and max(shares(same_size, Stage.VAE)) < 0.5
    yield cluster.done()
    assert long.right and same_size.right and short.right


@scripted
def test_a_checkpoint_that_a_video_came_with_outlasts_a_second_death_and_goes_only_to_denoise(cluster):
    _, denoise, _ = yield from start(cluster)
    first = film(cluster)
    yield cluster.until(lambda: first.request.checkpoint, "step 10 is saved")
    first.cancel()
    bare = cluster.arrival(Submit, lambda order: order.stages == (Stage.VAE,) and not order.work.checkpoint)
    second = cluster.submit_work(replace(first.work, checkpoint=first.request.checkpoint), "video")
    yield cluster.until(lambda: len(shares(second, Stage.DENOISE)) > 2, "it goes on")
    denoise.kill()
    denoise = cluster.restart(denoise)
    yield bare
    yield cluster.done()
    assert second.right and len(denoise.device.steps) == 20


@scripted
def test_large_checkpoints_are_further_apart(cluster):
    _, denoise, _ = yield from start(cluster)
    counts = []
    for size in (0, 3_000_000):
        denoise.device.checkpoint_bytes, denoise.device.steps = size, []
        film(cluster, steps=61)
        yield cluster.done()
        counts.append(sum(step.rows[0].save for step in denoise.device.steps))
    assert counts == [6, 3]
