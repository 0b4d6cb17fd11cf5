"""The base of the families whose transformer predicts a flow from noise to picture."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from adapter.work import ImageWork
from node.diffusion.families.family import Family


def to_patches(latents: Tensor) -> Tensor:
    """[rows, channels, height, width] -> [rows, height/2 * width/2, channels * 4]"""
    return functional.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2).contiguous()


def from_patches(patches: Tensor, like: Tensor) -> Tensor:
    return functional.pixel_shuffle(patches.transpose(1, 2).unflatten(2, (like.shape[2] // 2, -1)), 2)


class Flow(Family):
    denoiser_name = "transformer"
    half = torch.bfloat16

    def skipped_steps(self, work: ImageWork) -> int:
        # diffusers' flow pipelines round the remaining steps up, whereas its UNet pipelines round down.
        return 0 if work.image is None else int(work.steps - work.steps * self.argument(work, "strength"))

    def shift(self, sampler: Any, work: ImageWork) -> float:
        """The timestep shift (mu): a larger image spends more of its steps at high noise."""
        config = sampler.config
        tokens = work.width * work.height // self.token_side**2
        few, many = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        least, most = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        return float(least + (most - least) * (tokens - few) / (many - few))

    def add_noise(self, sampler: Any, clean: Tensor, noise: Tensor, timestep: Tensor) -> Tensor:
        if not hasattr(sampler, "scale_noise"):
            raise ValueError(f"{type(sampler).__name__} cannot start from a picture; leave out the image")
        noisy: Tensor = sampler.scale_noise(clean, timestep, noise)
        return noisy

    def estimate_clean(self, sampler: Any, latents: Tensor, prediction: Tensor, timestep: float) -> Tensor:
        return latents - timestep / float(sampler.config.num_train_timesteps) * prediction

    def from_vae(self, latents: Tensor, work: ImageWork) -> Tensor:
        return super().from_vae(latents - float(self.vae.config.shift_factor), work)

    def to_vae(self, latents: Tensor, work: ImageWork) -> Tensor:
        return super().to_vae(latents, work) + float(self.vae.config.shift_factor)
