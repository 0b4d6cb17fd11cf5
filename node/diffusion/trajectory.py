"""The denoising state of one image: its latents, sampler and generator."""

import copy
import inspect
from typing import NamedTuple

import torch
from torch import Tensor

from adapter.results import Preview
from adapter.work import ImageWork
from node.diffusion.families.family import Family
from node.diffusion.pixels import read_mask
from node.diffusion.stage_output import Tensors, pack, select, take


class _Unmasked(NamedTuple):
    """For inpainting with a denoiser that has no mask input: the original, pasted outside the mask after each step."""

    repaint: Tensor
    image: Tensor
    noise: Tensor


class Trajectory:
    """Draws random numbers in the order of diffusers' pipelines: image, noise, masked image, then each step's."""

    def __init__(self, family: Family, work: ImageWork, stage_output: Tensors) -> None:
        self.work = work
        self.generator = torch.Generator("cpu").manual_seed(work.seed)
        # The sampler's timesteps stay on the CPU, so that a step never waits for the device to read one.
        self.sampler = copy.deepcopy(family.pipeline.scheduler)
        self.done = 0  # model calls; a second-order sampler makes two per step
        self._family = family
        self._takes_generator = "generator" in inspect.signature(self.sampler.step).parameters
        self._shape = family.latent_shape(work)
        self._scale = family.cfg_scale(work)
        sides = ["prompt"] if self._scale is None else ["negative", "prompt"]
        self.conditions = [self._condition(select(side, stage_output)) for side in sides]  # one for each batch row
        self._timesteps = self._schedule()
        self._unmasked: _Unmasked | None = None
        self._mask_channels: Tensor | None = None
        self.latents = self._start(stage_output)
        self._scaled = self.latents
        self.calls = len(self._timesteps)
        count = min(work.previews, self.calls - 1)
        self._previews = {(index + 1) * self.calls // (count + 1): index for index in range(count)}
        self.fresh_sampler = dict(vars(self.sampler))  # a checkpoint holds what differs from this

    def model_input(self) -> tuple[Tensor, float]:
        timestep = self._timesteps[self.done]
        scales = hasattr(self.sampler, "scale_model_input")
        self._scaled = self.sampler.scale_model_input(self.latents, timestep) if scales else self.latents
        if self._mask_channels is None:
            return self._scaled, float(timestep)
        return torch.cat([self._scaled, self._mask_channels], dim=1), float(timestep)

    def advance(self, predictions: Tensor) -> Preview | None:
        """Take the model's output for `model_input`, a row per condition."""
        family, timestep = self._family, self._timesteps[self.done]
        if self._scale is None:
            prediction = predictions.clone()  # a sampler's history must not keep the whole batch alive
        else:
            prediction = family.guide(predictions[:1], predictions[1:], self._scale)
        noise = {"generator": self.generator} if self._takes_generator else {}
        output = self.sampler.step(prediction, timestep, self.latents, **noise)
        self.latents = output.prev_sample.to(family.dtype)
        self.done += 1
        if unmasked := self._unmasked:
            image = unmasked.image
            if self.done < self.calls:
                image = family.add_noise(self.sampler, image, unmasked.noise, self._timesteps[self.done].view(1))
            self.latents = torch.where(unmasked.repaint, self.latents, image)
        if self.done not in self._previews:
            return None
        clean = getattr(output, "pred_original_sample", getattr(output, "denoised", None))
        if clean is None:
            clean = family.estimate_clean(self.sampler, self._scaled, prediction, float(timestep))
        if unmasked:
            clean = torch.where(unmasked.repaint, clean, unmasked.image)
        return Preview(self._previews[self.done], self.for_vae(clean))

    def for_vae(self, latents: Tensor) -> bytes:
        return pack({"latents": self._family.to_vae(latents, self.work)})

    def _condition(self, text: Tensors) -> Tensors:
        family = self._family
        condition = family.condition(self.work)
        for name, shape in family.blank_shapes().items():
            if len(shape) == 3 and name in text:  # [1, tokens, width], of any length
                shape = (1, *text[name].shape[1:2], shape[2])
            condition[name] = take(text, name, shape).to(family.dtype)
        return {name: tensor.to(family.device) for name, tensor in condition.items()}

    def _schedule(self) -> Tensor:
        skipped = self._family.schedule(self.sampler, self.work)
        if skipped >= self.work.steps:
            strength = self._family.argument(self.work, "strength")
            raise ValueError(f"strength {strength} leaves none of {self.work.steps} steps; raise one or the other")
        first = skipped * self.sampler.order
        if hasattr(self.sampler, "set_begin_index"):
            self.sampler.set_begin_index(first)
        timesteps: Tensor = self.sampler.timesteps[first:]
        return timesteps

    def _start(self, stage_output: Tensors) -> Tensor:
        family, work = self._family, self.work
        if family.reads_mask and work.mask is None:
            raise ValueError("this checkpoint only inpaints; send an edit with an image and a mask")
        from_noise = work.image is None or (work.mask is not None and family.argument(work, "strength") == 1)
        pastes = work.mask is not None and not family.reads_mask
        image = self._sample(select("image", stage_output)) if pastes or not from_noise else None
        noise = self._randn(family.dtype).to(family.device)
        if work.mask is not None:
            mask = read_mask(work.mask, work.width, work.height)
            repaint = mask[..., :: family.vae_scale, :: family.vae_scale].to(family.device)
            if image is not None and pastes:
                self._unmasked = _Unmasked(repaint, image, noise)
                if "image.deviation" in stage_output:
                    # diffusers samples the masked image and discards it. Keep the generator in step.
                    self._randn(stage_output["image.mean"].dtype)
            else:
                masked = self._sample(select("masked", stage_output))
                self._mask_channels = torch.cat([repaint.to(family.dtype), masked], dim=1)
        if image is None or from_noise:
            latents: Tensor = noise * getattr(self.sampler, "init_noise_sigma", 1.0)
            return latents
        return family.add_noise(self.sampler, image, noise, self._timesteps[:1])

    def _sample(self, distribution: Tensors) -> Tensor:
        latents = take(distribution, "mean", self._shape)
        if "deviation" in distribution:
            latents = latents + take(distribution, "deviation", self._shape) * self._randn(latents.dtype)
        return self._family.from_vae(latents.to(self._family.device, self._family.dtype), self.work)

    def _randn(self, dtype: torch.dtype) -> Tensor:
        return torch.randn(self._shape, generator=self.generator, dtype=dtype)
