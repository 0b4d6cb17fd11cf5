import gc
import tempfile
from itertools import islice
from pathlib import Path

import msgspec
import pytest
import torch
from msgspec.structs import replace

from adapter.roles import Role, Stage
from node.diffusion.modular import values
from tests.node.diffusion.modular.films import pixels, steps, video
from tests.node.diffusion.ranks import PHOTO, staged, work

VERSION_1 = Path(__file__).with_name("checkpoint_version_1.bin")
SMALLEST = video(width=16, height=16, frames=1)


def checkpoints_of(ranks, work):
    return [result.checkpoint for _, result in steps(ranks, work, save=True) if result.checkpoint]


def resumed(ranks, work, checkpoint):
    """The pixels, and the denoising steps that they took."""
    stages = []
    run = (stages.append(each[0]) or each for each in steps(ranks, replace(work, checkpoint=checkpoint)))
    return *pixels(run), stages.count(Stage.DENOISE)


@pytest.mark.parametrize(
    ("name", "work"),
    [("wan-experts-image", video(image=PHOTO, steps=5, frames=5)), ("z-image", work(image=PHOTO, steps=6))],
)
def test_a_run_that_resumes_at_any_step_gives_the_same_pixels(checkpoint, name, work):
    ranks = staged(checkpoint(name))
    (expected, total), saved = resumed(ranks, work, None), checkpoints_of(ranks, work)
    assert len(saved) == total - 1
    for done, each in enumerate(saved, 1):
        made, count = resumed(ranks, work, each)
        assert (made == expected).all() and count == total - done


def test_a_checkpoint_of_version_1_resumes_with_its_schedulers_history(checkpoint):
    ranks, stored = staged(checkpoint("wan")), VERSION_1.read_bytes()
    assert resumed(ranks, SMALLEST, stored)[1] == 2
    changes = values.unpack(msgspec.msgpack.decode(stored)["changes"], torch.device("cpu"))
    assert {name for holder, name in changes if not holder} == {"latents"}
    assert [each.shape for each in changes["scheduler", "model_outputs"]] == [(1, 16, 1, 2, 2)] * 2


def test_a_checkpoint_that_is_damaged_or_anothers_costs_only_time(checkpoint):
    ranks = staged(checkpoint("wan"))
    expected, _ = resumed(ranks, SMALLEST, None)
    own, other = checkpoints_of(ranks, SMALLEST)[1], checkpoints_of(ranks, replace(SMALLEST, seed=9))[1]
    newer = msgspec.msgpack.encode(msgspec.msgpack.decode(own) | {"version": 2})
    for bad in (b"", own[:-9], own[:-1] + bytes([own[-1] ^ 1]), other, newer):
        made, count = resumed(ranks, SMALLEST, bad)
        assert (made == expected).all() and count == SMALLEST.steps


def test_a_video_goes_through_the_vae_a_latent_frame_at_a_time(checkpoint):
    run = steps(staged(checkpoint("wan-image")), video(image=PHOTO, frames=13, steps=1))
    assert [stage for stage, _ in run] == [*[Stage.VAE_ENCODE] * 4, Stage.ENCODE, Stage.DENOISE, *[Stage.VAE] * 4]


@pytest.mark.parametrize(("count", "role"), [(3, Role.DENOISE), (7, Role.VAE)])
def test_a_task_that_ends_in_mid_stage_leaves_no_tensor_and_no_file(checkpoint, monkeypatch, tmp_path, count, role):
    def tensors():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    ranks = staged(checkpoint("wan"))
    pixels(steps(ranks, video()))
    gc.collect()
    before = tensors()
    assert list(islice(steps(ranks, video()), count))[-1][0].role is role
    assert tensors() > before
    ranks.runners[role].release("task")
    assert tensors() == before and not list(tmp_path.iterdir()) and torch.is_grad_enabled()
