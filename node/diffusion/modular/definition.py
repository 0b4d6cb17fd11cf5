"""What diffusers says of a pipeline: its modular form, which of its blocks make up each stage, and its defaults."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import diffusers
import torch

from adapter.roles import Role, Stage
from node.diffusion.families import MODULAR
from node.diffusion.families.family import call_defaults
from node.settings import StartupError
from node.weights.pipeline_folder import PipelineFolder

STAGES = (Stage.VAE_ENCODE, Stage.ENCODE, Stage.DENOISE, Stage.VAE)  # in the order in which they run
_GIVEN = {"prompt", "image", "width", "height", "num_frames", "num_inference_steps", "generator"}  # by a request


def modular_class(folder: PipelineFolder) -> Any:
    """None if diffusers has no blocks for the pipeline."""
    from diffusers.modular_pipelines.modular_pipeline import MODULAR_PIPELINE_MAPPING

    # A checkpoint that is saved to redraw pictures, such as SDXL's refiner, is not what its family's blocks expect.
    if folder.own_code() or "strength" in _ordinary_defaults(folder):
        return None
    if (name := MODULAR.get(folder.class_name)) is None:
        from diffusers.pipelines.auto_pipeline import _get_model

        name = _get_model(folder.class_name)
    choose = MODULAR_PIPELINE_MAPPING.get(name)
    # diffusers' table lacks some pipelines, whose two classes are named alike.
    alike = folder.class_name.removesuffix("Pipeline").removesuffix("Modular") + "ModularPipeline"
    return getattr(diffusers, choose(folder.settings) if choose else alike, None)


class Definition:
    def __init__(self, folder: PipelineFolder, device: torch.device) -> None:
        self.folder = folder
        # diffusers takes the device from the first model, which may be one whose weights are on another rank.
        facts: dict[str, Any] = {"device": device, "_execution_device": device}
        self.is_wan = folder.class_name.startswith("Wan")
        if self.is_wan and (scale := folder.config("vae").get("scale_factor_spatial")):
            facts["vae_scale_factor_spatial"] = scale  # the blocks overlook that Wan 2.2's VAE also patches by 2
        modular = modular_class(folder)
        # The settings of a modular index may name other blocks than the class's own.
        index = "modular_config_dict" if "_blocks_class_name" in folder.settings else "config_dict"
        self.pipeline = type(modular.__name__, (modular,), facts)(**{index: folder.settings})
        self._blocks = self.pipeline.blocks
        self.inputs = {each.name: each for each in self._blocks.inputs if each.name}
        self.output = self._blocks.outputs[0].name
        self._check()
        self.stages = self._split()
        if folder.class_name == "Flux2Pipeline":
            from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE

            # The block's copy has lost a line break, and so would draw other images than the ordinary pipeline.
            self._blocks.sub_blocks["text_encoder"].DEFAULT_SYSTEM_MESSAGE = SYSTEM_MESSAGE

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The arguments that the blocks take, and those of the checkpoint's own pipeline, whose defaults go first."""
        ordinary = _ordinary_defaults(self.folder)
        defaults = dict.fromkeys(ordinary) | {name: each.default for name, each in self.inputs.items()}
        return defaults | {name: value for name, value in ordinary.items() if isinstance(value, int | float)}

    @property
    def needs_image(self) -> bool:
        if workflows := self._blocks._workflow_map:
            return {"prompt": True} not in workflows.values()
        return "image" in self.inputs and self.inputs["image"].required

    def components_of(self, role: Role) -> set[str]:
        blocks = (block for stage in STAGES if role.runs(stage) for block in self.stages[stage])
        return {name for block in blocks for name in block.component_names} & self.folder.components.keys()

    def inputs_of(self, *stages: Stage) -> list[Any]:
        return [each for stage in stages for block in self.blocks_in(stage) for each in _own_inputs(block)]

    def blocks_in(self, stage: Stage) -> list[Any]:
        return [block for top in self.stages[stage] for block in walk(top)]

    def _check(self) -> None:
        name = self.folder.class_name
        if self.output not in ("images", "videos") or "denoise" not in self._blocks.sub_blocks:
            raise StartupError(f"{name} does not denoise an image or a video, so Baton can't serve it.")
        made = {each.name for block in walk(self._blocks) for each in block.intermediate_outputs}
        if lacking := {each for each in self.inputs if self.inputs[each].required} - made - _GIVEN:
            raise StartupError(f"{name} needs {', '.join(sorted(lacking))}, and a request has a prompt and a picture.")
        if self.needs_image and self.folder.settings.get("expand_timesteps"):
            raise StartupError(f"diffusers has no blocks for this {name}. Serve it as a WanPipeline, from text.")

    def _split(self) -> dict[Stage, list[Any]]:
        names, blocks = list(self._blocks.sub_blocks), list(self._blocks.sub_blocks.values())
        middle = names.index("denoise")
        before = blocks[:middle]
        return {
            # A block that has no model only prepares arguments, which either of these stages may need.
            Stage.VAE_ENCODE: [block for block in before if "vae" in block.component_names or not _has_model(block)],
            Stage.ENCODE: [block for block in before if "vae" not in block.component_names],
            Stage.DENOISE: [blocks[middle]],
            Stage.VAE: blocks[middle + 1 :],
        }


def walk(block: Any) -> Iterator[Any]:
    """The block and all those within it, of every branch."""
    yield block
    for inner in block.sub_blocks.values():
        yield from walk(inner)


def _ordinary_defaults(folder: PipelineFolder) -> dict[str, Any]:
    own = getattr(diffusers, folder.class_name, None)
    return call_defaults(own) if isinstance(own, type) and issubclass(own, diffusers.DiffusionPipeline) else {}


def _own_inputs(block: Any) -> list[Any]:
    return list(getattr(block, "loop_inputs", ()) if block.sub_blocks else block.inputs)


def _has_model(block: Any) -> bool:
    return any(spec.default_creation_method == "from_pretrained" for spec in block.expected_components)
