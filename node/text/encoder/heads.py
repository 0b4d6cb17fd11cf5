"""What follows the pooling: sentence-transformers' layers, or the model's own classification head."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from node.kernels.interface import CenteredNorm
from node.linear.packer import Packer
from node.text.layers.linear import Linear
from node.text.models.transformers.definition import Unsupported
from node.weights.config_files import Size, read_struct
from node.weights.quantized import dense
from node.weights.sentence_modules import Module
from node.weights.tensor_files import TensorFiles

Layer = Callable[[Tensor], Tensor]  # of [texts, width]


class _Dense(Struct):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


def load_layer(module: Module, width: int, packer: Packer) -> tuple[Layer, int]:
    """Takes the width of its input, and also gives that of its output."""
    if module.kind == "Normalize":
        return lambda x: functional.normalize(x.float(), dim=1).to(x.dtype), width
    files, kernels = TensorFiles(module.folder, sliced=False), packer.kernels
    if module.kind == "LayerNorm":
        weight, bias = (dense(files.take(f"norm.{name}", width)) for name in ("weight", "bias"))
        place = kernels.device, kernels.activation_dtype
        return partial(kernels.layer_norm, norm=CenteredNorm(weight.to(*place), bias.to(*place), 1e-5)), width

    config = read_struct(module.folder / "config.json", _Dense)
    outputs, activation = config.out_features, _activation(config.activation_function)

    def load(name: str, has_bias: bool) -> Layer:
        bias = dense(files.take(f"{name}.bias", outputs)) if has_bias else None
        return Linear(kernels, packer.unchanged(files.take(f"{name}.weight", outputs, width), bias))

    linear = load("linear", config.bias)
    if not config.use_residual:
        return lambda x: activation(linear(x)), outputs
    residual = nn.Identity() if outputs == width else load("residual", False)
    return lambda x: activation(linear(x)) + residual(x), outputs


def _activation(path: str) -> Layer:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"):
        raise Unsupported(f"one of its dense layers has the activation {path}")
    activation: Layer = getattr(nn, name)()
    return activation


class _Pooled(nn.Module):
    """Stands in for the trunk of a classifier, which then takes each pooled vector for a text of one token."""

    def __init__(self, pooler: nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler  # BERT keeps the first layer of its head in the trunk

    def forward(self, *_: Any, inputs_embeds: Any, **__: Any) -> Any:
        pooled = None if self.pooler is None else self.pooler(inputs_embeds)
        return BaseModelOutputWithPoolingAndCrossAttentions(inputs_embeds, pooled)


def split_off_head(classifier: Any) -> Layer:
    """Afterwards the classifier no longer holds its trunk."""
    classifier.set_submodule(classifier.base_model_prefix, _Pooled(getattr(classifier.base_model, "pooler", None)))

    def head(pooled: Tensor) -> Tensor:
        logits: Tensor = classifier(inputs_embeds=pooled[:, None]).logits
        return logits

    return head
