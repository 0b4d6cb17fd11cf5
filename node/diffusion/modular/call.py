"""One request's call of a modular pipeline, on one stage: its own schedulers and guiders, and its state."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from diffusers import SchedulerMixin
from diffusers.guiders.guider_utils import BaseGuidance
from diffusers.modular_pipelines.modular_pipeline import PipelineState
from PIL import Image

from adapter.roles import Stage
from node.diffusion.modular import values
from node.diffusion.modular.definition import STAGES, Definition
from node.diffusion.step import ImageRow


class Call:
    def __init__(self, definition: Definition, stage: Stage, row: ImageRow) -> None:
        self.work, self.blocks = row.work, definition.stages[stage]
        self._definition, self._stage = definition, stage
        self.pipeline = copy.copy(definition.pipeline)  # it shares the models
        for name, component in self.pipeline.components.items():
            if isinstance(component, SchedulerMixin | BaseGuidance):
                setattr(self.pipeline, name, copy.deepcopy(component))
        self._set_guidance()
        self.state: Any = PipelineState()
        arguments = self._arguments()
        for name, each in definition.inputs.items():
            if (value := arguments.get(name, copy.deepcopy(each.default))) is not None:
                self.state.set(name, value, each.kwargs_type)
        # Every stage can make these from the work. The generator is not among them, since it changes in place.
        self._arguments_given = {name: value for name, value in self.state.values.items() if name != "generator"}
        if stage is not row.work.stages[0]:
            for name, value, group in values.unpack(row.stage_output or b"", self.pipeline.device):
                self.state.set(name, value, group)

    def run(self, blocks: Iterable[Any]) -> None:
        for block in blocks:
            _, self.state = block(self.pipeline, self.state)

    def stage_output(self) -> bytes:
        """The values that the blocks of later stages take, by name or by group."""
        taken = self._definition.inputs_of(*STAGES[STAGES.index(self._stage) + 1 :])
        wanted = {each.name or each.kwargs_type for each in taken}
        groups = {name: group for group, names in self.state.kwargs_mapping.items() for name in names}
        return values.pack(
            [
                (name, value, groups.get(name))
                for name, value in self.state.values.items()
                if (name in wanted or groups.get(name, name) in wanted)
                and (name not in self._arguments_given or value is not self._arguments_given[name])
            ]
        )

    def _arguments(self) -> dict[str, Any]:
        work, size = self.work, (self.work.width, self.work.height)
        arguments = {
            "prompt": work.prompt,
            "negative_prompt": work.negative_prompt,
            "width": work.width,
            "height": work.height,
            "num_inference_steps": work.steps,
            "generator": torch.Generator("cpu").manual_seed(work.seed),
            "guidance_scale": self._argument("guidance_scale"),
            "strength": work.strength,
            "image": work.image and Image.frombytes("RGB", size, work.image),
            "mask_image": work.mask and Image.frombytes("L", size, work.mask),
            "output_type": "pil",
        }
        if clip := work.clip:
            arguments |= {"num_frames": clip.frames, "fps": clip.fps, "frame_rate": clip.fps}
        return {name: value for name, value in arguments.items() if value is not None}

    def _argument(self, name: str) -> Any:
        value = getattr(self.work, name)
        return self._definition.defaults.get(name) if value is None else value

    def _set_guidance(self) -> None:
        """Blocks ask a guider. It is set so that a scale means what it does to the checkpoint's own pipeline."""
        work, definition = self.work, self._definition
        true_cfg = "true_cfg_scale" in definition.defaults
        scale = self._argument("true_cfg_scale" if true_cfg else "guidance_scale")
        for name, own_scale in (("guider", None), ("guider_2", work.guidance_scale_2)):
            guider = getattr(self.pipeline, name, None)
            if guider is None or scale is None:
                continue
            # In the original formulation, and so in Z-Image, a scale of 0 is no guidance. Otherwise 1 is.
            original = getattr(guider, "use_original_formulation", False)
            guider.use_original_formulation = original or definition.folder.class_name.startswith("ZImage")
            guided = scale > (0 if guider.use_original_formulation else 1)
            if guided and not (true_cfg and work.negative_prompt is None):
                guider.guidance_scale = scale if own_scale is None else own_scale
                guider.enable()
            elif self._stage is not Stage.ENCODE or not self._denoiser_requires("negative_prompt_embeds"):
                guider.disable()

    def _denoiser_requires(self, name: str) -> bool:
        """Wan's wants the negative prompt's embeddings even when it won't use them."""
        return any(each.name == name and each.required for each in self._definition.inputs_of(Stage.DENOISE))
