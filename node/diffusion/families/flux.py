"""FLUX.1, and the base of Qwen-Image."""

from typing import Any, ClassVar

import numpy as np
import torch
from diffusers import FluxImg2ImgPipeline, FluxInpaintPipeline, FluxPipeline
from torch import Tensor

from adapter.work import ImageWork
from node.diffusion.families.family import BLANK_TOKENS, call_defaults, stack, unstack
from node.diffusion.families.flow import Flow, from_patches, to_patches
from node.diffusion.stage_output import Tensors


class Flux(Flow):
    name = "FLUX"
    options = (*Flow.options, "true_cfg_scale")
    generate: ClassVar[Any] = FluxPipeline
    edit: ClassVar[Any] = FluxImg2ImgPipeline
    inpaint: ClassVar[Any] = FluxInpaintPipeline

    @property
    def token_side(self) -> int:
        return self.vae_scale * 2

    def encode(self, texts: list[str]) -> list[Tensors]:
        length = call_defaults(self.generate)["max_sequence_length"]
        embeds, pooled, _ = self.pipeline.encode_prompt(texts, device=self.device, max_sequence_length=length)
        return unstack(encoder_hidden_states=embeds, pooled_projections=pooled)

    def cfg_scale(self, work: ImageWork) -> float | None:
        scale: float = self.argument(work, "true_cfg_scale")
        return scale if scale > 1 and work.negative_prompt is not None else None

    def blank_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.denoiser.config
        return {
            "encoder_hidden_states": (1, BLANK_TOKENS, config.joint_attention_dim),
            "pooled_projections": (1, config.pooled_projection_dim),
        }

    def condition(self, work: ImageWork) -> Tensors:
        if not self.denoiser.config.guidance_embeds:
            return {}
        if (scale := self.argument(work, "guidance_scale")) is None:
            raise ValueError("this checkpoint has no default for guidance_scale; give one")
        return {"guidance": torch.tensor([scale], dtype=torch.float32)}

    def schedule(self, sampler: Any, work: ImageWork) -> int:
        if sampler.config.get("use_flow_sigmas"):
            sampler.set_timesteps(work.steps, mu=self.shift(sampler, work))
        else:
            sampler.set_timesteps(sigmas=np.linspace(1, 1 / work.steps, work.steps), mu=self.shift(sampler, work))
        return self.skipped_steps(work)

    def predict(self, latents: Tensor, timesteps: Tensor, conditions: list[Tensors]) -> Tensor:
        batch = stack(conditions)
        sides = (1, latents.shape[2] // 2, latents.shape[3] // 2)
        patches = self.denoiser(
            to_patches(latents),
            timestep=timesteps.to(self.dtype) / 1000,  # rounded first, as the pipeline does
            # All rows share the position ids, (0, y, x) for a patch and zeros for text, so they must have one size.
            img_ids=torch.cartesian_prod(*(torch.arange(side, device=self.device) for side in sides)).to(self.dtype),
            txt_ids=latents.new_zeros(batch["encoder_hidden_states"].shape[1], 3),
            **batch,
            return_dict=False,
        )[0]
        return from_patches(patches, latents)
