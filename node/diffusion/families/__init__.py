"""Which diffusers pipelines are split into stages. Importing this needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from node.weights.pipeline_folder import PipelineFolder

if TYPE_CHECKING:
    from node.diffusion.families.family import Family

# `_class_name` in model_index.json -> the family's module and class
_FAMILIES = {
    "StableDiffusionPipeline": ("stable_diffusion", "StableDiffusion"),
    "StableDiffusionInpaintPipeline": ("stable_diffusion", "StableDiffusion"),
    "LatentConsistencyModelPipeline": ("lcm", "LatentConsistency"),
    "StableDiffusionXLPipeline": ("sdxl", "StableDiffusionXL"),
    "StableDiffusionXLInpaintPipeline": ("sdxl", "StableDiffusionXL"),
    "StableDiffusion3Pipeline": ("sd3", "StableDiffusion3"),
    "FluxPipeline": ("flux", "Flux"),
    "QwenImagePipeline": ("qwen_image", "QwenImage"),
}
# Any pipeline that has modular blocks can be split. These are tested, and so are split by default. With each is its
# name in diffusers' table of modular pipelines, which can otherwise be found only by importing every pipeline.
MODULAR = {
    "Flux2Pipeline": "flux2",
    "Flux2KleinPipeline": "flux2-klein",
    "LTXPipeline": "ltx",
    "QwenImageEditPipeline": "qwenimage-edit",
    "WanImageToVideoPipeline": "wan-i2v",
    "WanPipeline": "wan",
    "ZImagePipeline": "z-image",
}


def is_split_by_default(folder: PipelineFolder) -> bool:
    return folder.class_name in (*_FAMILIES, *MODULAR) and not folder.own_code()


def is_staged(folder: PipelineFolder) -> bool:
    """Whether it has a family of its own, which batches and shards. One that brings its own code runs whole."""
    return folder.class_name in _FAMILIES and not folder.own_code()


def family_of(class_name: str) -> "type[Family]":
    module, name = _FAMILIES[class_name]
    family: type[Family] = getattr(import_module(f"{__name__}.{module}"), name)
    return family
