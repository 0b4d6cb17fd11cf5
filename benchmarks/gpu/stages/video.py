"""Wan 2.1 at the widths of its 1.3B model but with few blocks, against diffusers.

It runs a rank's runner in this process, since all that crosses between ranks is bytes in main memory.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import diffusers
import numpy as np
import torch
from msgspec.structs import replace

from adapter.roles import Stage
from adapter.work import Clip, ImageWork
from benchmarks.gpu.check import Check
from node.diffusion.step import ImageRow
from tests.node.diffusion.modular.checkpoints import save_wan
from tests.node.diffusion.modular.films import pixels, steps, video
from tests.node.diffusion.ranks import Ranks, runner

TOLERANCE = 0.25  # of the change that another seed makes


class Plan(NamedTuple):
    denoiser: dict[str, object]  # this and `vae` change the configs of the tests' tiny pipeline
    vae: dict[str, object]
    work: ImageWork


FULL = Plan(
    {"num_layers": 4, "num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "freq_dim": 256},
    {"base_dim": 96, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2},
    video(width=832, height=480, frames=9, steps=8),
)
TOY = Plan({}, {}, video(width=16, height=16, frames=5, steps=3))


def run(check: Check) -> None:
    plan, device = (FULL, "cuda:0") if check.on_gpu else (TOY, "cpu")
    folder, work = save_wan(Path(check.folder, "wan"), **plan.vae), plan.work
    kind = diffusers.WanTransformer3DModel
    kind.from_config(kind.load_config(folder / "transformer"), **plan.denoiser).save_pretrained(folder / "transformer")
    ranks = Ranks(*[runner(folder, device=device, dtype="bfloat16")] * 3)
    pipeline = diffusers.WanPipeline.from_pretrained(folder, dtype={"default": torch.bfloat16, "vae": torch.float32})
    pipeline.to(device).set_progress_bar_config(disable=True)

    other = _diffusers_frames(pipeline, replace(work, seed=work.seed + 1))  # which also warms up the device
    expected, theirs = _timed(lambda: _diffusers_frames(pipeline, work))
    made, ours = _timed(lambda: pixels(steps(ranks, work))[0])
    error, fault = _distance(made, expected), _distance(other, expected)
    text = f"they differ from diffusers' by {error:.2f} of 255 on average, and by {fault:.2f} with another seed"
    check.report("frames", "ok" if error < TOLERANCE * fault else "failed", text, error=error, fault=fault)
    text = f"{work.frames} frames take {ours:.2f} s with H.264, and {theirs:.2f} s in diffusers"
    check.report("speed", "ok", text, seconds=ours, diffusers_seconds=theirs)

    *_, last = (result.checkpoint for _, result in steps(ranks, work, save=True) if result.checkpoint)
    drift = _distance(pixels(steps(ranks, replace(work, checkpoint=last)))[0], made)
    text = f"from a checkpoint of {len(last)} bytes, the frames differ by {drift:.2f} of 255 on average"
    check.report("resumed", "ok" if drift <= error + 0.01 else "failed", text, drift=drift)
    if check.on_gpu:
        short, long = (_decoding_peak(ranks, replace(work, steps=1, clip=Clip(frames, 16))) for frames in (9, 93))
        text = f"decoding 93 frames takes {long / short:.2f} times the memory of 9 (target: under 2)"
        check.report("vae memory", "ok" if long < 2 * short else "missed", text, short_bytes=short, long_bytes=long)


def _decoding_peak(ranks: Ranks, work: ImageWork) -> int:
    latents = next(result.stage_output for stage, result in steps(ranks, work) if stage is Stage.DENOISE)
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    while ranks.run(Stage.VAE, [ImageRow("task", work, latents)])[0].left:
        pass
    return torch.cuda.max_memory_allocated() - held


def _diffusers_frames(pipeline: diffusers.WanPipeline, work: ImageWork) -> np.ndarray:
    sizes = {"width": work.width, "height": work.height, "num_frames": work.frames, "num_inference_steps": work.steps}
    generator = torch.Generator("cpu").manual_seed(work.seed)
    return np.asarray(pipeline(work.prompt, generator=generator, output_type="pil", **sizes).frames[0])


def _distance(frames: np.ndarray, others: np.ndarray) -> float:
    return float(np.abs(frames.astype(np.int16) - others).mean())


def _timed(make: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    began = time.perf_counter()
    return make(), time.perf_counter() - began
