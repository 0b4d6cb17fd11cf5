"""Stable Diffusion 1.x and 2.x, and the base of the other UNet families."""

from typing import Any, ClassVar

import numpy as np
import torch
from diffusers import StableDiffusionImg2ImgPipeline, StableDiffusionInpaintPipeline, StableDiffusionPipeline
from torch import Tensor

from adapter.work import ImageWork
from node.diffusion.families.family import BLANK_TOKENS, Family, stack, unstack
from node.diffusion.stage_output import Tensors


class StableDiffusion(Family):
    name = "Stable Diffusion"
    denoiser_name = "unet"
    half = torch.float16
    generate: ClassVar[Any] = StableDiffusionPipeline
    edit: ClassVar[Any] = StableDiffusionImg2ImgPipeline
    inpaint: ClassVar[Any] = StableDiffusionInpaintPipeline

    def encode(self, texts: list[str]) -> list[Tensors]:
        embeds, _ = self.pipeline.encode_prompt(texts, self.device, 1, do_classifier_free_guidance=False)
        return unstack(embeds=embeds)

    def cfg_scale(self, work: ImageWork) -> float | None:
        # A UNet that was distilled with guidance takes the scale as an input.
        return None if self.denoiser.config.time_cond_proj_dim else super().cfg_scale(work)

    def blank_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"embeds": (1, BLANK_TOKENS, self.denoiser.config.cross_attention_dim)}

    def condition(self, work: ImageWork) -> Tensors:
        if not (size := self.denoiser.config.time_cond_proj_dim):
            return {}
        scale = torch.tensor([self.argument(work, "guidance_scale") - 1])
        return {"guidance": self.pipeline.get_guidance_scale_embedding(scale, size).to(self.dtype)}

    def schedule(self, sampler: Any, work: ImageWork) -> int:
        sampler.set_timesteps(work.steps)
        return 0 if work.image is None else work.steps - int(work.steps * self.argument(work, "strength"))

    def add_noise(self, sampler: Any, clean: Tensor, noise: Tensor, timestep: Tensor) -> Tensor:
        noisy: Tensor = sampler.add_noise(clean, noise, timestep)
        return noisy

    def predict(self, latents: Tensor, timesteps: Tensor, conditions: list[Tensors]) -> Tensor:
        batch = stack(conditions)
        embeds, guidance = batch.pop("embeds"), batch.pop("guidance", None)
        prediction: Tensor = self.denoiser(
            latents, timesteps, embeds, timestep_cond=guidance, added_cond_kwargs=batch, return_dict=False
        )[0]
        return prediction

    def estimate_clean(self, sampler: Any, latents: Tensor, prediction: Tensor, timestep: float) -> Tensor:
        if not hasattr(sampler, "alphas_cumprod"):
            return latents
        alphas = sampler.alphas_cumprod.cpu().numpy()
        alpha = float(np.interp(timestep, np.arange(len(alphas)), alphas))
        signal: float = max(alpha, 1e-8) ** 0.5
        noise: float = (1 - alpha) ** 0.5
        match sampler.config.get("prediction_type"):
            case "sample":
                return prediction
            case "v_prediction":
                return signal * latents - noise * prediction
            case _:
                return (latents - noise * prediction) / signal

    def screen(self, pixels: Tensor) -> tuple[Tensor, list[bool]]:
        pixels, flags = self.pipeline.run_safety_checker(pixels, self.device, self.dtype)
        return pixels, [bool(flag) for flag in flags] if flags else [False] * len(pixels)
