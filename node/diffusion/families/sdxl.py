"""Stable Diffusion XL."""

import torch
from diffusers import StableDiffusionXLImg2ImgPipeline, StableDiffusionXLInpaintPipeline, StableDiffusionXLPipeline
from torch import Tensor

from adapter.work import ImageWork
from node.diffusion.families.family import unstack
from node.diffusion.families.stable_diffusion import StableDiffusion
from node.diffusion.stage_output import Tensors


class StableDiffusionXL(StableDiffusion):
    name = "SDXL"
    vae_overflows = True
    generate = StableDiffusionXLPipeline
    edit = StableDiffusionXLImg2ImgPipeline
    inpaint = StableDiffusionXLInpaintPipeline

    def encode(self, texts: list[str]) -> list[Tensors]:
        embeds, _, pooled, _ = self.pipeline.encode_prompt(texts, device=self.device, do_classifier_free_guidance=False)
        return unstack(embeds=embeds, text_embeds=pooled)

    def negative_text(self, work: ImageWork) -> str | None:
        # No negative prompt is not the same as an empty one.
        zeros = work.negative_prompt is None and self.pipeline.config.force_zeros_for_empty_prompt
        return None if zeros else super().negative_text(work)

    def blank_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.denoiser.config
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        return super().blank_shapes() | {"text_embeds": (1, pooled)}

    def condition(self, work: ImageWork) -> Tensors:
        size = [work.height, work.width]
        # The original size, the corner of the crop, the target size
        return super().condition(work) | {"time_ids": torch.tensor([[*size, 0, 0, *size]], dtype=self.dtype)}

    def from_vae(self, latents: Tensor, work: ImageWork) -> Tensor:
        # diffusers' inpainting pipeline does not normalize the encoded image by the VAE's mean and deviation.
        if work.mask is None and (moments := self._moments(latents)):
            latents = (latents - moments[0]) / moments[1]
        return super().from_vae(latents, work)

    def to_vae(self, latents: Tensor, work: ImageWork) -> Tensor:
        latents = super().to_vae(latents, work)
        return latents * moments[1] + moments[0] if (moments := self._moments(latents)) else latents

    def screen(self, pixels: Tensor) -> tuple[Tensor, list[bool]]:
        if self.pipeline.watermark is not None:
            pixels = self.pipeline.watermark.apply_watermark(pixels)
        return pixels, [False] * len(pixels)

    def _moments(self, like: Tensor) -> list[Tensor]:
        """Each channel's mean and deviation, where the VAE has them, as Playground's does."""
        moments = [self.vae.config.get("latents_mean"), self.vae.config.get("latents_std")]
        return [] if None in moments else [like.new_tensor(values).view(1, -1, 1, 1) for values in moments]
