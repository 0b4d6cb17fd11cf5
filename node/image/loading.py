"""Builds a diffusers pipeline with the weights of one role."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from adapter.roles import Role, Stage
from node.image.deep_conv import use_deep_convs
from node.image.families.family import Family
from node.image.folder import PipelineFolder
from node.settings import StartupError


def load_whole(folder: PipelineFolder, device: torch.device, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    with _loading(folder):
        pipeline = _load(folder, dtype=dtype, trust_remote_code=trust_remote_code)
        _place(pipeline, folder.components, device)
    return pipeline


def load_stages(
    folder: PipelineFolder, family: type[Family], role: Role, device: torch.device, dtype: torch.dtype
) -> Family:
    own = {name for name in folder.components if _needs(role, name, family)}
    dtypes = {"default": dtype}
    if family.vae_overflows and dtype is torch.float16 and folder.config("vae").get("force_upcast", True):
        dtypes["vae"] = torch.float32
    with _loading(folder):
        others: dict[str, Any] = dict.fromkeys(folder.components.keys() - own)
        # The pipeline reads these two's configs on every role: for the VAE's scale, default sizes and more.
        for name in others.keys() & {"vae", family.denoiser_name}:
            with torch.device("meta"):
                others[name] = getattr(diffusers, folder.components[name][1]).from_config(folder.config(name))
        pipeline = _load(folder, dtype=dtypes, **others)
        _place(pipeline, own, device)
    if device.type == "cpu" and dtype is torch.float32 and "unet" in own:
        use_deep_convs(pipeline.unet)
    return family(pipeline, device, dtype)


def _needs(role: Role, component: str, family: type[Family]) -> bool:
    if component.startswith(("text_encoder", "tokenizer")):
        return role.runs(Stage.ENCODE)
    if component in ("vae", "safety_checker", "feature_extractor"):
        return role.runs(Stage.VAE)
    if component == family.denoiser_name:
        return role.runs(Stage.DENOISE)
    return component == "scheduler"


def _load(folder: PipelineFolder, **arguments: Any) -> Any:
    arguments |= dict.fromkeys(folder.absent)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder.path, variant=folder.variant(), **arguments)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _place(pipeline: Any, components: Iterable[str], device: torch.device) -> None:
    for name in components:
        if isinstance(model := getattr(pipeline, name, None), torch.nn.Module):
            if missing := [key for key, weight in model.named_parameters() if weight.is_meta]:
                raise ValueError(f"its {name} lacks {len(missing)} weights, such as {missing[0]}. Download it again.")
            model.requires_grad_(False).to(device)


@contextmanager
def _loading(folder: PipelineFolder) -> Iterator[None]:
    # diffusers' warnings quote the end of a prompt that is too long. transformers' name missing weights, so they stay.
    diffusers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The weights of {folder.path} do not fit the device. Use a 16-bit --dtype, or give each role a device."
        ) from error
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise StartupError(f"Cannot load the {folder.class_name} in {folder.path}: {error}") from error
