"""Builds a diffusers pipeline with the weights of one role."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
import transformers
from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj
from safetensors import SafetensorError

from adapter.roles import Role, Stage
from node.diffusion.deep_conv import use_deep_convs
from node.diffusion.families.family import Family
from node.diffusion.packing.packing import Packing
from node.settings import StartupError
from node.weights.pipeline_folder import PipelineFolder
from node.weights.processor import load_processor


def load_whole(
    folder: PipelineFolder, device: torch.device, dtype: torch.dtype, trust_remote_code: bool, packing: Packing
) -> Any:
    with loading(folder):
        pipeline = _load(folder, {"default": dtype}, trust_remote_code=trust_remote_code, **packing.read_denoisers())
        _place(pipeline, folder.components, device)
        packing.make_adaptable(pipeline)
    return pipeline


def load_stages(
    folder: PipelineFolder, family: type[Family], role: Role, device: torch.device, dtype: torch.dtype, packing: Packing
) -> Family:
    own = {name for name in folder.components if _needs(role, name, family)}
    dtypes = {"default": dtype}
    if family.vae_overflows and dtype is torch.float16 and folder.config("vae").get("force_upcast", True):
        dtypes["vae"] = torch.float32
    with loading(folder):
        others: dict[str, Any] = dict.fromkeys(folder.components.keys() - own)
        # Every role's pipeline reads the VAE's and the denoiser's configs, for the VAE's scale, default sizes and more.
        for name in others.keys() & {"vae", family.denoiser_name}:
            with torch.device("meta"):
                others[name] = getattr(diffusers, folder.components[name][1]).from_config(folder.config(name))
        pipeline = _load(folder, dtypes, **others, **packing.read_denoisers())
        _place(pipeline, own, device)
        if device.type == "cpu" and dtype is torch.float32 and "unet" in own:
            use_deep_convs(pipeline.unet)
        packing.make_adaptable(pipeline)
    return family(pipeline, device, dtype)


def load_components(
    folder: PipelineFolder, own: set[str], device: torch.device, dtypes: dict[str, torch.dtype], packing: Packing
) -> dict[str, Any]:
    """For modular blocks: the components in `own`, and for the configs that blocks read, diffusers' other models."""
    with loading(folder):
        components = packing.read_denoisers()
        for name in sorted(folder.components.keys() - components.keys()):
            library, class_name = folder.components[name]
            dtype = dtypes.get(name, dtypes["default"])
            if name in own or name == "scheduler":
                components[name] = _load_component(folder, name, dtype)
            elif library == "diffusers" and folder.config(name):
                with torch.device("meta"):
                    components[name] = getattr(diffusers, class_name).from_config(folder.config(name)).to(dtype)
        _place(pipeline := SimpleNamespace(**components), own, device)
        packing.make_adaptable(pipeline)
    return components


def _load_component(folder: PipelineFolder, name: str, dtype: torch.dtype) -> Any:
    if model_class := _transformers_class(folder, name):
        return _load_checked(folder, name, model_class, dtype)
    if _is_processor(folder, name):
        return load_processor(folder.path / name, remote=False)
    found = simple_get_class_obj(*folder.components[name])
    if not issubclass(found, torch.nn.Module):
        return found.from_pretrained(folder.path / name)
    return found.from_pretrained(folder.path / name, dtype=dtype, variant=folder.variant_of(name), use_safetensors=True)


def _is_processor(folder: PipelineFolder, name: str) -> bool:
    """Whether it joins a tokenizer to an image processor, and so would ask for torchvision."""
    library, class_name = folder.components[name]
    return library == "transformers" and class_name.endswith("Processor") and "ImageProcessor" not in class_name


def _needs(role: Role, component: str, family: type[Family]) -> bool:
    if component.startswith(("text_encoder", "tokenizer")):
        return role.runs(Stage.ENCODE)
    if component in ("vae", "safety_checker", "feature_extractor"):
        return role.runs(Stage.VAE)
    if component == family.denoiser_name:
        return role.runs(Stage.DENOISE)
    return component == "scheduler"


def _load(folder: PipelineFolder, dtypes: dict[str, torch.dtype], **arguments: Any) -> Any:
    arguments |= dict.fromkeys(folder.absent)
    for name in sorted(folder.components.keys() - arguments.keys()):
        if model_class := _transformers_class(folder, name):
            arguments[name] = _load_checked(folder, name, model_class, dtypes["default"])
        elif _is_processor(folder, name):
            arguments[name] = load_processor(folder.path / name, remote=False)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(
        folder.path, dtype=dtypes, variant=folder.variant(), use_safetensors=True, **arguments
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _transformers_class(folder: PipelineFolder, name: str) -> Any:
    """The class of a text encoder, a safety checker or the like, and None for other components."""
    library, class_name = folder.components[name]
    if not folder.config(name) or class_name in folder.own_code():
        return None
    module = transformers if library == "transformers" else getattr(diffusers.pipelines, library, None)
    found = getattr(module, class_name, None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _load_checked(folder: PipelineFolder, name: str, model_class: Any, dtype: torch.dtype) -> Any:
    """transformers fills missing weights at random, and diffusers does not pass its report on."""
    variant = folder.variant_of(name)
    model, report = model_class.from_pretrained(
        folder.path / name, dtype=dtype, variant=variant, use_safetensors=True, output_loading_info=True
    )
    _refuse_missing(name, sorted(report["missing_keys"]))
    return model


def _refuse_missing(name: str, missing: list[str]) -> None:
    if missing:
        raise ValueError(f"its {name} lacks {len(missing)} weights, such as {missing[0]}. Download it again.")


def _place(pipeline: Any, components: Iterable[str], device: torch.device) -> None:
    for name in components:
        if isinstance(model := getattr(pipeline, name, None), torch.nn.Module):
            _refuse_missing(name, [key for key, weight in model.named_parameters() if weight.is_meta])
            model.requires_grad_(False).to(device)


@contextmanager
def loading(folder: PipelineFolder) -> Iterator[None]:
    # diffusers' warnings quote overlong prompts, so silence them. Keep transformers', which name missing weights.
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
