"""Runs a pipeline that has no family: its whole call is one denoising step, and the other stages only pass data on."""

import logging
import re
from inspect import Parameter
from typing import Any

import diffusers
import numpy as np
import torch
from msgspec import structs
from torch._dynamo.exc import TorchDynamoException

from adapter.card import ImageCard
from adapter.results import Picture
from adapter.roles import Stage
from adapter.work import ImageWork
from node.diffusion.families.family import call_defaults
from node.diffusion.stage_output import pack, unpack
from node.diffusion.step import ImageResult, ImageRow
from node.settings import StartupError
from node.weights.pipeline_folder import PipelineFolder

log = logging.getLogger(__name__)

_OPTIONS = ("negative_prompt", "guidance_scale", "true_cfg_scale")
_NEEDED = {"prompt", "width", "height", "num_inference_steps", "generator"}
# Arguments and class names of pipelines that make something other than an image, or need more than a prompt
_UNSUPPORTED_ARGUMENTS = {"num_frames", "video", "video_length", "control_image", "mask_image", "strength"}
_UNSUPPORTED_NAMES = re.compile("Control|Edit|Prior|Video")
_NSFW_FIELDS = ("nsfw_content_detected", "nsfw_detected")


def check_class(folder: PipelineFolder) -> None:
    """Refuse a pipeline before its weights are read. One with its own code is checked once it is loaded."""
    if folder.has_own_class:
        return
    if (pipeline_class := getattr(diffusers, folder.class_name, None)) is None:
        raise StartupError(f"diffusers {diffusers.__version__} has no {folder.class_name}. Upgrade diffusers.")
    _check_call(pipeline_class)


def runs_whole(folder: PipelineFolder) -> bool:
    try:
        check_class(folder)
    except StartupError:
        return False
    return True


def _check_call(pipeline_class: Any) -> None:
    defaults = call_defaults(pipeline_class)
    required = {name for name, default in defaults.items() if default is Parameter.empty} - {"self", "args", "kwargs"}
    unsupported = _UNSUPPORTED_ARGUMENTS & defaults.keys() or _UNSUPPORTED_NAMES.search(pipeline_class.__name__)
    if unsupported or not required <= _NEEDED <= defaults.keys() or ("image" in defaults and _edits(pipeline_class)):
        raise StartupError(
            f"{pipeline_class.__name__} is not a text-to-image pipeline, and has no modular form in diffusers. "
            "Serve one whose call makes a picture from a prompt, a size and a number of steps."
        )


def _edits(pipeline_class: Any) -> bool:
    """Some text-to-image calls take an optional picture; diffusers' list tells them from editors."""
    from diffusers.pipelines.auto_pipeline import AUTO_TEXT2IMAGE_PIPELINES_MAPPING  # imports every pipeline

    return pipeline_class not in AUTO_TEXT2IMAGE_PIPELINES_MAPPING.values()


class WholePipeline:
    def __init__(self, pipeline: Any) -> None:
        _check_call(type(pipeline))
        self.name = f"{type(pipeline).__name__}, unstaged"
        self.card = _describe(pipeline)
        self.denoiser = _denoiser_of(pipeline)
        self._pipeline = pipeline

    def exercise(self) -> None:
        """Calls the denoiser at the default size, with guidance and without, since guidance may double the batch."""
        work = ImageWork("warm-up", self.card.width, self.card.height, steps=2, seed=0)
        self._generate(work)
        if "guidance_scale" in self.card.options:
            self._generate(structs.replace(work, guidance_scale=1.0))

    def warm_up(self) -> int:
        side = 4 * self.card.size_multiple
        # Some pipelines round any size up to a trained one, which is too much to ask of a CPU at start-up.
        rounds = "use_resolution_binning" in call_defaults(self._pipeline.__class__)
        extra = {"use_resolution_binning": False} if rounds else {}
        if error := self._generate(ImageWork("warm-up", side, side, steps=2, seed=0), **extra).error:
            log.warning("The warm-up at %dx%d failed, which may be only for its size: %s", side, side, error)
        return 0  # nothing is batched

    def run(self, stage: Stage, rows: list[ImageRow]) -> list[ImageResult]:
        if stage is Stage.DENOISE:
            return [self._generate(row.work) for row in rows]
        if stage is Stage.VAE:
            return [_unwrap(row.stage_output) for row in rows]
        return [ImageResult(stage_output=pack({})) for _ in rows]

    def release(self, task: str) -> None:
        """No task has state between steps."""

    def _generate(self, work: ImageWork, **extra: Any) -> ImageResult:
        options = {name: value for name in _OPTIONS if (value := getattr(work, name)) is not None}
        try:
            output = self._pipeline(
                prompt=work.prompt,
                width=work.width,
                height=work.height,
                num_inference_steps=work.steps,
                generator=torch.Generator("cpu").manual_seed(work.seed),
                **options,
                **extra,
            )
        except (torch.OutOfMemoryError, torch.AcceleratorError, TorchDynamoException):
            raise  # the device or the compiler failed, not the request
        except (ValueError, IndexError, RuntimeError) as error:  # bad arguments, too many steps, a bad size
            return ImageResult(error=f"{type(self._pipeline).__name__} refuses these arguments: {error}")
        pixels = torch.from_numpy(np.array(output.images[0].convert("RGB")))
        flagged = any(any(getattr(output, name, None) or ()) for name in _NSFW_FIELDS)
        return ImageResult(stage_output=pack({"pixels": pixels, "flagged": torch.tensor(flagged)}), done=1)


def _unwrap(stage_output: bytes | None) -> ImageResult:
    try:
        tensors = unpack(stage_output)
    except ValueError as error:
        return ImageResult(error=str(error))
    height, width, _ = tensors["pixels"].shape
    return ImageResult(picture=Picture(width, height, tensors["pixels"].numpy().tobytes(), bool(tensors["flagged"])))


def _denoiser_of(pipeline: Any) -> Any:
    return getattr(pipeline, "transformer", None) or getattr(pipeline, "unet", None)


def _describe(pipeline: Any) -> ImageCard:
    """Guesses the card from diffusers' conventions. Where a pipeline doesn't follow one, the usual value is taken."""
    defaults = call_defaults(pipeline.__class__)
    config = getattr(_denoiser_of(pipeline), "config", {})
    scale = _number(getattr(pipeline, "vae_scale_factor", None), 8)
    token_side = max(
        scale * _number(config.get("patch_size"), 1),
        _number(getattr(getattr(pipeline, "image_processor", None), "config", {}).get("vae_scale_factor"), 1),
    )
    latent_side = _number(getattr(pipeline, "default_sample_size", config.get("sample_size")), 1024 // scale)
    return ImageCard(
        width=_number(defaults["width"], latent_side * scale),
        height=_number(defaults["height"], latent_side * scale),
        steps=_number(defaults["num_inference_steps"], 50),
        size_multiple=max(8, token_side),
        pixels_per_token=token_side**2,
        options=[name for name in _OPTIONS if name in defaults],
    )


def _number(value: object, otherwise: int) -> int:
    return value if isinstance(value, int) and value > 0 else otherwise
