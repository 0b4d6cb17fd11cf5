"""A modular pipeline's card, from diffusers' conventions. Where a pipeline follows none, the usual value is taken."""

import math
from typing import Any

from msgspec import UNSET

from adapter.card import ImageCard, VideoCard
from node.diffusion.modular.definition import Definition


def describe(definition: Definition) -> ImageCard:
    """Call it once the pipeline has its models, or their configs."""
    pipeline, defaults = definition.pipeline, definition.defaults
    side = _token_side(definition)
    return ImageCard(
        width=defaults.get("width") or _first(pipeline, "default_width") or 1024,
        height=defaults.get("height") or _first(pipeline, "default_height") or 1024,
        steps=defaults.get("num_inference_steps") or 50,
        size_multiple=side,
        pixels_per_token=side**2,
        options=_options(definition),
        video=_video(definition) if definition.output == "videos" else UNSET,
        needs_image=definition.needs_image,
    )


def _options(definition: Definition) -> list[str]:
    pipeline, defaults, inputs = definition.pipeline, definition.defaults, definition.inputs
    honoured = {
        "negative_prompt": "negative_prompt" in defaults,
        "guidance_scale": "guidance_scale" in defaults or hasattr(pipeline, "guider"),
        "guidance_scale_2": hasattr(pipeline, "guider_2"),
        "true_cfg_scale": "true_cfg_scale" in defaults and hasattr(pipeline, "guider"),
        "image": "image" in inputs,
        "mask": "mask_image" in inputs,
        "strength": "strength" in inputs,
    }
    return [name for name in honoured if honoured[name]]


def _video(definition: Definition) -> VideoCard:
    pipeline, defaults = definition.pipeline, definition.defaults
    # No file of Wan's names its rate. Only the 5B model, which expands its timesteps, was trained at 24.
    usual_fps = 16 if definition.is_wan and not definition.folder.settings.get("expand_timesteps") else 24
    return VideoCard(
        frames=defaults.get("num_frames") or _first(pipeline, "default_num_frames") or 81,
        fps=float(defaults.get("frame_rate") or defaults.get("fps") or usual_fps),
        frame_step=_first(pipeline, "vae_scale_factor_temporal", "vae_temporal_compression_ratio") or 1,
    )


def _token_side(definition: Definition) -> int:
    pipeline = definition.pipeline
    scale = _first(pipeline, "vae_scale_factor", "vae_scale_factor_spatial", "vae_spatial_compression_ratio") or 8
    patch = definition.folder.config("transformer").get("patch_size") or 1
    # A pipeline that packs its latents outside the denoiser says so only to its processor.
    processors = (getattr(pipeline, name) for name in pipeline.config_component_names)
    sides = [each.config.get("vae_scale_factor") or 1 for each in processors if hasattr(each, "config")]
    return math.lcm(16, scale * (patch[-1] if isinstance(patch, list) else patch), *sides)


def _first(pipeline: Any, *names: str) -> int | None:
    return next((value for name in names if isinstance(value := getattr(pipeline, name, None), int)), None)
