"""Brings an adapter's tensors from any trainer's layout to peft's, with the converters of diffusers' pipeline."""

import re
from collections.abc import Callable, Container
from typing import Any

import torch
from diffusers.utils.state_dict_utils import StateDictType, convert_state_dict_to_peft, convert_unet_state_dict_to_peft
from torch import Tensor

from node.settings import StartupError
from node.weights.lora.weights import FLOATS

Tensors = dict[str, Tensor]

FUSE = "Fuse it into its base with diffusers' fuse_lora, and serve the result as a model."
_HALF = re.compile(r"(.+)\.lora_(A|B|down|up)(?:\.[^.]+)?\.weight")
_OTHER_METHODS = {"dora_scale": "DoRA", "lora_magnitude": "DoRA", "lokr_": "LoKr", "hada_": "LoHa", "oft_": "OFT"}


def half_of(key: str) -> tuple[str, str] | None:
    """The layer's path, and "A" or "B"."""
    match = _HALF.fullmatch(key)
    return (match[1], "A" if match[2] in ("A", "down") else "B") if match else None


def to_peft(tensors: Tensors, pipeline_class: Any, name: str, denoiser: Any, layers: Container[str]) -> Tensors:
    """Each key then begins with its component's name. `name` and `layers` are those of the first `denoiser`."""
    _check(tensors)
    tensors = _with_alphas_applied(tensors)
    # The denoiser's own save_lora_adapter, and peft's save_pretrained, name its layers with no component.
    bare = {key.removeprefix("base_model.model."): tensor for key, tensor in tensors.items()}
    if all(key.endswith(".alpha") or ((half := half_of(key)) and half[0] in layers) for key in bare):
        tensors = {f"{name}.{key}": tensor for key, tensor in bare.items()}
    if not all(half_of(key) and key.startswith(f"{name}.") for key in tensors if not key.endswith(".alpha")):
        tensors = _dropping_nothing(tensors, lambda marked: _convert(marked, pipeline_class, denoiser))
    return {key: tensor for key, tensor in tensors.items() if not key.endswith(".alpha")}


def _check(tensors: Tensors) -> None:
    for key, tensor in tensors.items():
        if method := next((method for mark, method in _OTHER_METHODS.items() if mark in key), None):
            raise StartupError(f"It is a {method} adapter, since it holds {key}, and Baton serves only LoRA.")
        if tensor.numel() != 1 if key.endswith(".alpha") else tensor.dtype not in FLOATS or not tensor.numel():
            raise StartupError(f"Its {key} is {tensor.dtype} {list(tensor.shape)}, which no LoRA adapter holds.")
        if not tensor.isfinite().all():
            raise StartupError(f"Its {key} is NaN or infinite. Its training may have diverged.")


def _with_alphas_applied(tensors: Tensors) -> Tensors:
    """Scales each B by kohya's alpha / rank. Converters differ in whether they do, so they get alphas that mean 1."""
    scaled = {key: tensor for key, tensor in tensors.items() if not key.endswith(".alpha")}
    for key, b in list(scaled.items()):
        if (half := half_of(key)) and half[1] == "B" and b.dim() > 1 and (name := f"{half[0]}.alpha") in tensors:
            rank, alpha = b.shape[1], tensors[name].item()
            scaled[key], scaled[name] = b if alpha == rank else b.float() * (alpha / rank), torch.tensor(float(rank))
    return scaled


def _convert(tensors: Tensors, pipeline_class: Any, denoiser: Any) -> Tensors:
    try:
        if hasattr(pipeline_class, "lora_state_dict"):
            converted = pipeline_class.lora_state_dict(tensors, unet_config=denoiser.config)
            tensors = converted[0] if isinstance(converted, tuple) else converted
    except (ValueError, LookupError, AttributeError, AssertionError, RuntimeError, TypeError) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise StartupError(f"diffusers can't read it as an adapter of a {pipeline_class.__name__} ({cause}).") from None
    texts = {key: tensor for key, tensor in tensors.items() if key.startswith("text_encoder")}
    others = {key: tensor for key, tensor in tensors.items() if key not in texts}
    renamed: Tensors = convert_unet_state_dict_to_peft(
        others | convert_state_dict_to_peft(texts, StateDictType.DIFFUSERS_OLD)
    )
    return renamed


@torch.inference_mode(False)
@torch.enable_grad()
def _dropping_nothing(tensors: Tensors, convert: Callable[[Tensors], Tensors]) -> Tensors:
    """Converters leave out what they don't know, at most with a line in the log. Autograd tells what that was.

    A mark of zero is added to each, and a mark that gets no gradient has reached no output.
    """
    marks = {key: torch.zeros((), requires_grad=True) for key in tensors if not key.endswith(".alpha")}
    converted = convert({key: tensor + marks[key] if key in marks else tensor for key, tensor in tensors.items()})
    if sums := [tensor.sum() for tensor in converted.values() if tensor.requires_grad]:
        torch.autograd.backward(sums)
    if dropped := [key for key, mark in marks.items() if mark.grad is None and tensors[key].any()]:
        raise StartupError(
            f"diffusers has no place in this model for {len(dropped)} of its {len(marks)} tensors, such as "
            f"{dropped[0]}. It is for another base model, or it changes more than linear and convolution layers."
        )
    return {key: tensor.detach() for key, tensor in converted.items()}
