import diffusers
import numpy as np
import pytest
import torch

from adapter.card import VideoCard
from adapter.roles import Role, Stage
from node.diffusion.step import ImageRow
from node.settings import StartupError
from node.weights.checkpoint import Checkpoint
from tests.node.diffusion.modular.checkpoints import reference
from tests.node.diffusion.modular.films import pixels, steps, video
from tests.node.diffusion.pipelines import difference, edit_json
from tests.node.diffusion.ranks import PHOTO, mixed, runner, staged, work

WIDE = {"width": 64, "height": 32}
WORKS = {
    "wan": [
        video(),
        video("rain", seed=2, frames=13, negative_prompt="sun", guidance_scale=3.0),
        video(guidance_scale=1.0),
    ],
    "wan-image": [video(image=PHOTO), video(image=PHOTO[::-1], frames=5)],
    "wan-experts": [video(), video(guidance_scale=2.0, guidance_scale_2=8.0)],
    "wan-experts-image": [video(image=PHOTO)],
    "wan-dense": [video(**WIDE)],
    "ltx": [video(**WIDE, fps=25)],
    "flux2": [work(), work(width=64, height=64, image=PHOTO[:3072] * 4, guidance_scale=2.0)],
    "flux2-klein": [work("a lighthouse " * 30), work("a lighthouse " * 30, guidance_scale=1.0)],
    "z-image": [work(), work(guidance_scale=0.0), work(guidance_scale=0.5, negative_prompt="dark")],
}


def equal(made, expected):
    """But for the few pixels that round the other way."""
    return difference(made, expected) <= 1 and (made != expected).mean() < 0.01


@pytest.mark.parametrize("name", WORKS)
def test_works_that_take_turns_on_three_ranks_each_equal_diffusers_own(checkpoint, name):
    folder, works = checkpoint(name), WORKS[name]
    made = pixels(*(steps(staged(folder), each, f"task-{index}") for index, each in enumerate(works)))
    expected = [reference(folder, each) for each in works]
    assert [equal(*pair) for pair in zip(made, expected, strict=True)] == [True] * len(works)
    alike = [each for each in expected[1:] if each.shape == expected[0].shape]
    assert all(difference(each, expected[0]) > 2 for each in alike), "the weights hide a wrong argument"


def test_z_image_edits_as_diffusers_does(checkpoint):
    folder, edit = checkpoint("z-image"), work(image=PHOTO, strength=0.5)
    assert equal(*pixels(steps(staged(folder), edit)), reference(folder, edit, "ZImageImg2ImgPipeline"))


def test_qwen_image_edit_equals_diffusers_own(checkpoint, monkeypatch):
    # Both would scale the picture to a million pixels.
    for module in ("modular_pipelines.qwenimage.encoders", "pipelines.qwenimage.pipeline_qwenimage_edit"):
        monkeypatch.setattr(f"diffusers.{module}.calculate_dimensions", lambda area, ratio: (96, 64, None))
    folder, ranks = checkpoint("qwen-image-edit"), staged(checkpoint("qwen-image-edit"))
    for edit in (work(image=PHOTO), work(image=PHOTO, negative_prompt="blur", true_cfg_scale=6.0)):
        assert equal(*pixels(steps(ranks, edit)), reference(folder, edit))
    [refused] = ranks.run(Stage.ENCODE, [ImageRow("task", work())])
    assert "starts from a picture" in refused.error


def test_a_mixed_rank_makes_a_video_too(checkpoint):
    folder = checkpoint("wan")
    assert equal(*pixels(steps(mixed(folder), video())), reference(folder, video()))


def test_a_checkpoint_that_was_saved_only_in_modular_form_is_served(checkpoint, tmp_path):
    pipeline = diffusers.ModularPipeline.from_pretrained(str(checkpoint("wan-experts")))
    pipeline.load_components()
    pipeline.save_pretrained(str(tmp_path))
    assert Checkpoint(tmp_path).is_diffusion and not (tmp_path / "model_index.json").exists()
    [expected] = pipeline(
        prompt="a kite",
        width=48,
        height=32,
        num_frames=9,
        num_inference_steps=4,
        generator=torch.Generator().manual_seed(1),
        output_type="pil",
        output="videos",
    )
    assert equal(*pixels(steps(mixed(tmp_path), video())), np.asarray(expected))


def test_each_role_has_one_card_and_only_its_own_weights(checkpoint):
    runners = staged(checkpoint("wan-image")).runners
    [card] = {repr(each.card): each.card for each in runners.values()}.values()
    assert (card.width, card.height, card.size_multiple, card.needs_image) == (832, 480, 16, True)
    assert (card.video, card.options) == (VideoCard(81, 16, 4), ["negative_prompt", "guidance_scale", "image"])
    for role, own in (("encode", {"text_encoder", "image_encoder"}), ("denoise", {"transformer"}), ("vae", {"vae"})):
        models = runners[role].pipeline._definition.pipeline.components.items()
        assert {name for name, model in models if str(getattr(model, "device", "")) == "cpu"} == own


def test_what_ran_whole_still_does_on_a_mixed_rank_and_never_pairs_with_stages(checkpoint):
    folder = checkpoint("z-image")
    whole, split = mixed(folder).runners[Role.DENOISE], staged(folder).runners[Role.DENOISE]
    assert "unstaged" in whole.summary and whole.card != split.card
    assert (whole.card.width, whole.card.steps) == (split.card.width, split.card.steps)
    assert set(whole.card.options) < set(split.card.options)


def test_work_of_the_wrong_kind_is_told_where_to_go(checkpoint):
    ranks = staged(checkpoint("wan"))
    errors = [each.error for each in ranks.run(Stage.ENCODE, [ImageRow("a", work()), ImageRow("b", video(frames=8))])]
    assert "/v1/videos" in errors[0] and "multiple of 4" in errors[1]
    [result] = ranks.run(Stage.DENOISE, [ImageRow("c", video(), b"junk")])
    assert "damaged" in result.error


def test_a_pipeline_whose_blocks_would_misread_it_is_refused(tmp_path, checkpoint):
    (tmp_path / "model_index.json").write_bytes((checkpoint("wan-experts-image") / "model_index.json").read_bytes())
    edit_json(tmp_path / "model_index.json", expand_timesteps=True)
    with pytest.raises(StartupError, match="Serve it as a WanPipeline"):
        runner(tmp_path)
