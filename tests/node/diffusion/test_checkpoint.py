import msgspec
import pytest
from msgspec.structs import replace

from adapter.roles import Stage
from node.diffusion.step import ImageRow
from tests.node.diffusion.ranks import MASK, PHOTO, mixed, staged, work


def saved_run(ranks, request):
    [row] = ranks.encode([request])
    row.save = True
    [results] = ranks.denoise([row])
    assert results[-1].error is None and len(results) > 1
    return row, results


def resumed(ranks, row, data):
    [results] = ranks.denoise([ImageRow("resumed", replace(row.work, checkpoint=data), row.stage_output)])
    return results


@pytest.mark.filterwarnings("ignore:__array_wrap__")  # KDPM2 raises it a thousand times per schedule
@pytest.mark.parametrize(
    "name",
    [
        "sd1",
        "sd2",
        "sd1+ancestral",
        "sd1+dpm-sde",
        "sd1+heun",
        "sd1+kdpm2-ancestral",
        "sdxl+unipc",
        "lcm",
        "sd3+flow-heun",
        "flux-dev",
        "qwen-image",
    ],
)
def test_another_rank_reaches_the_same_latents_from_every_checkpoint(checkpoint, name):
    row, results = saved_run(staged(checkpoint(name)), work(steps=4))
    for before in results[:-1]:
        rest = resumed(mixed(checkpoint(name)), row, before.checkpoint)
        assert [each.done for each in rest] == list(range(before.done + 1, len(results) + 1))
        assert rest[-1].stage_output == results[-1].stage_output


def test_inpainting_resumes_with_the_previews_that_are_still_due(checkpoint):
    folder = checkpoint("sd1+ancestral")
    row, results = saved_run(staged(folder), work(steps=10, image=PHOTO, mask=MASK, strength=0.8, previews=3))
    rest = resumed(mixed(folder), row, results[2].checkpoint)
    assert [each.preview.index for each in rest if each.preview] == [1, 2]
    assert [each.preview for each in rest] == [each.preview for each in results[3:]]
    assert rest[-1].stage_output == results[-1].stage_output


def forge(data, **changes):
    return msgspec.msgpack.encode(msgspec.msgpack.decode(data) | changes)


def test_a_checkpoint_that_does_not_fit_costs_only_time(checkpoint):
    ranks = staged(checkpoint("sd1"))
    row, results = saved_run(ranks, work(steps=2))
    good = results[1].checkpoint
    unfit = [
        b"junk",
        good[:-9],
        saved_run(ranks, work(steps=2, seed=9))[1][1].checkpoint,
        saved_run(ranks, work(steps=2, width=32))[1][1].checkpoint,
        forge(good, done=99),
        forge(good, tensors=b"junk"),
        forge(good, sampler={"step": 1}),
        forge(good, sampler={"ets": ["no such tensor"]}),
    ]
    for data in unfit:
        again = resumed(ranks, row, data)
        assert (again[0].done, again[-1].stage_output) == (1, results[-1].stage_output)


def test_a_forged_history_fails_its_own_row_alone(checkpoint):
    ranks = staged(checkpoint("sd1"))
    row, results = saved_run(ranks, work())
    forged = replace(row.work, checkpoint=forge(results[1].checkpoint, sampler={"ets": 7}))
    bad, good = ranks.run(Stage.DENOISE, [ImageRow("forged", forged, row.stage_output), row])
    ranks.runners[Stage.DENOISE.role].release(row.task)
    assert "sampler" in bad.error
    assert (good.error, good.done) == (None, 1)
