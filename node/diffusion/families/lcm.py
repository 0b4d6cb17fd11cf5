"""Latent consistency models."""

from typing import Any

from diffusers import LatentConsistencyModelImg2ImgPipeline, LatentConsistencyModelPipeline

from adapter.work import ImageWork
from node.diffusion.families.stable_diffusion import StableDiffusion


class LatentConsistency(StableDiffusion):
    name = "LCM"
    options = ("guidance_scale", "image", "strength")
    generate = LatentConsistencyModelPipeline
    edit = LatentConsistencyModelImg2ImgPipeline

    def schedule(self, sampler: Any, work: ImageWork) -> int:
        # An edit takes all its steps, over a shorter stretch of the noise levels.
        sampler.set_timesteps(work.steps, strength=1.0 if work.image is None else self.argument(work, "strength"))
        return 0
