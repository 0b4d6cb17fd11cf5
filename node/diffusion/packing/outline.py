"""A pipeline's models without their weights, and which of their layers are packed or can be adapted."""

from typing import Any

import diffusers
import transformers
from accelerate import init_empty_weights
from torch import nn

from node.settings import StartupError
from node.weights.pipeline_folder import PipelineFolder

_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


def outline(folder: PipelineFolder, name: str) -> Any:
    """The component, with its parameters on the meta device."""
    (library, class_name), config = folder.components[name], folder.config(name)
    model_class = getattr(transformers if library == "transformers" else diffusers, class_name, None)
    if model_class is None or class_name in folder.own_code():
        raise StartupError(f"Baton can't quantize or adapt the {name} of {folder.path}, whose class is {class_name}.")
    config.pop("quantization_config", None)
    with init_empty_weights(include_buffers=False):
        if library == "transformers":
            return model_class(model_class.config_class.from_dict(config))
        return model_class.from_config(config)


def adaptable_components(folder: PipelineFolder) -> list[str]:
    """The denoisers, and the text encoders that diffusers would give an adapter too."""
    loadable = getattr(getattr(diffusers, folder.class_name, None), "_lora_loadable_modules", ())
    encoders = [name for name in loadable if name.startswith("text_encoder") and name in folder.components]
    return [*folder.denoisers, *encoders]


def adaptable_layers(model: nn.Module) -> dict[str, Any]:
    """By path. A subclass, such as a causal convolution, computes something else."""
    return {
        path: layer
        for path, layer in model.named_modules()
        if type(layer) in _LAYERS and getattr(layer, "groups", 1) == 1
    }


def stays_float32(model: Any, path: str) -> bool:
    """diffusers' rule for the parts of a model that 16 bits would harm."""
    return not set(path.split(".")).isdisjoint(getattr(model, "_keep_in_fp32_modules", None) or ())


def block_linears(model: nn.Module) -> list[str]:
    """The paths of the layers to pack: nearly all of a transformer's weights.

    The embedders and the output projection are left out. They are small, and no later layer averages their errors out.
    """
    blocks = tuple(f"{path}." for path, module in model.named_modules() if isinstance(module, nn.ModuleList))
    return [
        path
        for path, layer in model.named_modules()
        if type(layer) is nn.Linear and path.startswith(blocks) and not stays_float32(model, path)
    ]
