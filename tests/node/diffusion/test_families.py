"""Each image of a mixed batch, across three ranks, is the one that diffusers draws alone."""

import numpy as np
import pytest

from tests.node.diffusion.pipelines import difference, reference
from tests.node.diffusion.ranks import MASK, PHOTO, staged, work

UNETS = ["sd1", "sd2", "sdxl", "sd1+ancestral", "sd1+dpm", "sd1+heun", "sdxl+ancestral", "sdxl+unipc", "playground+edm"]
FLOWS = ["sd3", "sd3-without-t5", "sd3+flow-heun", "flux-dev", "flux-schnell", "qwen-image"]


def assert_like_diffusers(folder, works):
    pictures = staged(folder).draw(works)
    for picture, each in zip(pictures, works, strict=True):
        expected = reference(folder, each)
        assert difference(picture, expected) <= 2, each.prompt
        # Random weights barely react to some mistakes, such as wrong positions. Rounding moves very few pixels.
        assert (np.frombuffer(picture.pixels, np.uint8) != expected.ravel()).mean() < 0.02, each.prompt
    assert len({picture.pixels for picture in pictures}) == len(works)


def generations(name):
    cfg = {"true_cfg_scale": 3.0} if name.startswith(("flux", "qwen")) else {}
    return [
        work("a lighthouse at dusk", steps=5),
        work("two foxes", seed=2**63 + 5, steps=3, negative_prompt="blurry, dark", guidance_scale=4.0, **cfg),
        work("rain " * 150, seed=3, steps=2, guidance_scale=1.0),
        work("", seed=4, steps=3, negative_prompt=""),
    ]


@pytest.mark.parametrize("name", UNETS + FLOWS)
def test_generations_edits_and_inpainting_share_a_batch(checkpoint, name):
    edits = [
        work("in oils", seed=5, steps=5, image=PHOTO),
        work("in ink", seed=6, steps=4, image=PHOTO, strength=0.9, guidance_scale=0.0),
        work("a boat", seed=7, steps=3, image=PHOTO, mask=MASK, strength=1.0),
        work("a whale", seed=8, steps=4, image=PHOTO, mask=MASK),
    ]
    assert_like_diffusers(checkpoint(name), generations(name) + edits)


@pytest.mark.parametrize("name", ["sd3+flow-dpm", "flux-dev+flow-dpm"])
def test_flow_models_take_a_multistep_sampler(checkpoint, name):
    assert_like_diffusers(checkpoint(name), generations(name)[:2])


def test_lcm_embeds_each_rows_guidance(checkpoint):
    works = [work(), work(steps=2, guidance_scale=2.0), work(steps=1), work(steps=3, image=PHOTO, strength=0.5)]
    assert_like_diffusers(checkpoint("lcm"), works)


@pytest.mark.parametrize("name", ["sd-inpainting", "sdxl-inpainting+ancestral"])
def test_nine_channel_unets_inpaint(checkpoint, name):
    works = [work(image=PHOTO, mask=MASK, strength=strength) for strength in (1.0, 0.6)]
    assert_like_diffusers(checkpoint(name), [*works, work("a boat", image=PHOTO, mask=MASK, guidance_scale=1.0)])
