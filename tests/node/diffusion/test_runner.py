import logging

import pytest
import torch
from msgspec.structs import replace

from adapter.roles import Role, Stage
from node.diffusion.stage_output import unpack
from node.diffusion.step import ImageRow
from tests.node.diffusion.pipelines import difference, reference
from tests.node.diffusion.ranks import MASK, PHOTO, mixed, staged, work


def test_a_mixed_rank_gives_the_images_that_three_ranks_give(checkpoint):
    works = [work(), work(image=PHOTO)]
    assert mixed(checkpoint("sd1")).draw(works) == staged(checkpoint("sd1")).draw(works)


def test_unlike_rows_share_one_model_call(checkpoint):
    ranks = staged(checkpoint("sd1"))
    rows = ranks.encode([work(), work("fog", steps=9, guidance_scale=1.0), work(image=PHOTO, mask=MASK)])
    denoiser, batches = ranks.runners[Role.DENOISE], []
    with denoiser.pipeline.family.denoiser.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0]))):
        ranks.run(Stage.DENOISE, rows)
    for row in rows:
        denoiser.release(row.task)
    assert batches == [2 + 1 + 2]


def test_a_released_task_starts_again(checkpoint):
    ranks = staged(checkpoint("sd2"))
    [row] = ranks.encode([work()])
    assert [ranks.run(Stage.DENOISE, [row])[0].done for _ in range(2)] == [1, 2]
    ranks.runners[Role.DENOISE].release(row.task)
    ranks.runners[Role.DENOISE].release("never seen")
    assert [(each.done, each.left) for each in ranks.denoise([row])[0]] == [(1, 3), (2, 2), (3, 1), (4, 0)]


def test_one_vae_step_decodes_unlike_sizes(checkpoint):
    folder = checkpoint("sd2")
    ranks, works = staged(folder), [work(steps=1), work(steps=1, width=16), work(steps=1, seed=2)]
    rows = ranks.encode(works)
    pictures = ranks.decode(rows, [ranks.denoise([row])[0] for row in rows])
    assert max(difference(picture, reference(folder, each)) for picture, each in zip(pictures, works, strict=True)) <= 2


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("sd1", work(steps=1000), "at most 999"),
        ("lcm", work(steps=51), "at most 50"),
        ("lcm", work(steps=40, image=PHOTO, strength=0.1), "num_inference_steps"),
        ("lcm", work(negative_prompt="dark"), "does not take negative_prompt"),
        ("sd1", work(image=PHOTO, strength=0.1), "strength 0.1 leaves none of 4 steps"),
        ("flux-dev", work(image=PHOTO, strength=0.0), "strength 0.0 leaves none"),
        ("sd1", work(image=PHOTO, strength=1.5), "from 0 to 1"),
        ("sd1", work(guidance_scale=float("nan")), "finite"),
        ("sd1", work(guidance_scale=1e39), "overflow"),
        ("sd1", work(width=50), "multiple of 8"),
        ("sd1", work(image=PHOTO[:-1]), "needs 4608"),
        ("sd1", work(mask=MASK), "no image"),
        ("sd-inpainting", work(), "only inpaints"),
        ("sd3", work(width=256), "cannot draw 256x32"),
        ("sd3+flow-dpm", work(image=PHOTO), "cannot start from a picture"),
    ],
)
def test_refused_arguments_are_the_rows_error(checkpoint, name, bad, cause):
    ranks, row = staged(checkpoint(name)), ImageRow("bad", bad)
    for stage in bad.stages:
        while (result := ranks.run(stage, [row])[0]).left:
            pass
        if result.error:
            break
        row.stage_output = result.stage_output
    assert cause in result.error


def test_bad_rows_leave_their_neighbour_alone(checkpoint):
    folder = checkpoint("sd1")
    ranks = staged(folder)
    rows = ranks.encode([work(steps=8), work(image=PHOTO, strength=0.1), work(), work()])
    rows[2].stage_output = b"junk"
    rows[3].stage_output = staged(checkpoint("sdxl")).encode([work()])[0].stage_output
    history = ranks.denoise(rows)
    assert [results[-1].error is None for results in history] == [True, False, False, False]
    assert difference(ranks.decode(rows[:1], history[:1])[0], reference(folder, rows[0].work)) <= 2


@pytest.mark.parametrize(("steps", "expected"), [(8, [2, 4, 6]), (2, [1]), (1, [])])
def test_previews_are_evenly_spaced_and_never_the_last_step(checkpoint, steps, expected):
    ranks = staged(checkpoint("sd2"))
    [results] = ranks.denoise(ranks.encode([work(steps=steps, previews=3)]))
    assert [(each.preview.index, each.done) for each in results if each.preview] == list(enumerate(expected))


@pytest.mark.parametrize("name", ["sd1+ancestral", "lcm", "sd3", "qwen-image"])
def test_a_preview_decodes_and_does_not_disturb_the_image(checkpoint, name):
    ranks = staged(checkpoint(name))
    [results] = ranks.denoise(ranks.encode([work(previews=1)]))
    [preview] = [each.preview for each in results if each.preview]
    [decoded] = ranks.run(Stage.VAE, [ImageRow("preview", work(latents=preview.latents))])
    assert (decoded.picture.width, decoded.picture.height) == (48, 32)
    assert results[-1].stage_output == ranks.denoise(ranks.encode([work()]))[0][-1].stage_output


@pytest.mark.parametrize("name", ["sd1+ancestral", "sd2"])
def test_the_estimate_of_the_clean_latents_is_the_samplers_own(checkpoint, name):
    family = staged(checkpoint(name)).runners[Role.DENOISE].pipeline.family
    sampler = type(family.pipeline.scheduler).from_config(family.pipeline.scheduler.config)
    sampler.set_timesteps(7)
    timestep = sampler.timesteps[3]
    latents, prediction = torch.randn(2, 1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    estimate = family.estimate_clean(sampler, sampler.scale_model_input(latents, timestep), prediction, float(timestep))
    expected = sampler.step(prediction, timestep, latents).pred_original_sample
    torch.testing.assert_close(estimate, expected, atol=1e-3, rtol=1e-3)


def test_the_safety_checker_blacks_out_images_and_previews(checkpoint):
    ranks, request = staged(checkpoint("sd-strict")), work(previews=1)
    rows = ranks.encode([request])
    history = ranks.denoise(rows)
    [preview] = [each.preview for each in history[0] if each.preview]
    [early] = ranks.run(Stage.VAE, [ImageRow("preview", replace(request, latents=preview.latents))])
    for picture in (early.picture, *ranks.decode(rows, history)):
        assert picture.flagged
        assert difference(picture, reference(checkpoint("sd-strict"), request)) == 0
        assert not any(picture.pixels)


def test_an_image_that_passes_the_safety_checker_is_unchanged(checkpoint):
    [picture] = staged(checkpoint("sd-lenient")).draw([work()])
    assert not picture.flagged
    assert difference(picture, reference(checkpoint("sd-lenient"), work())) <= 2


def test_sdxl_applies_the_pipelines_watermark(checkpoint, monkeypatch):
    class Whitewash:
        apply_watermark = staticmethod(torch.ones_like)

    ranks = staged(checkpoint("sdxl"))
    monkeypatch.setattr(ranks.runners[Role.VAE].pipeline.family.pipeline, "watermark", Whitewash)
    assert set(ranks.draw([work(steps=1)])[0].pixels) == {255}


@pytest.mark.parametrize("name", ["sd1+ancestral", "sdxl", "sd3", "flux-dev", "qwen-image"])
def test_bfloat16_draws_the_noise_that_diffusers_draws(checkpoint, name):
    folder, request = checkpoint(name), work(steps=3, image=PHOTO, guidance_scale=2.0, strength=0.9)
    [picture] = mixed(folder, dtype="bfloat16").draw([request])
    rounding = difference(picture, reference(folder, request, torch.bfloat16))
    assert rounding < difference(picture, reference(folder, replace(request, seed=2), torch.bfloat16)) / 4


def test_only_a_guided_row_carries_a_negative_prompt(checkpoint):
    rows = staged(checkpoint("sd1")).encode([work(), work(guidance_scale=1.0)])
    assert [sorted(unpack(row.stage_output)) for row in rows] == [
        ["negative.embeds", "prompt.embeds"],
        ["prompt.embeds"],
    ]


@pytest.mark.parametrize("name", ["sd1", "sdxl", "sd3", "flux-dev", "pixart"])
def test_a_request_writes_neither_its_prompt_nor_a_progress_bar(checkpoint, name, caplog, capfd, monkeypatch):
    ranks = mixed(checkpoint(name))
    for library in ("diffusers", "transformers"):
        monkeypatch.setattr(logging.getLogger(library), "propagate", True)
    capfd.readouterr()
    ranks.draw([work("secret " * 200, steps=1)])
    assert "secret" not in caplog.text
    assert "%|" not in capfd.readouterr().err
