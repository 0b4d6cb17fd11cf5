"""Stands in for a weight that a back end has packed, where a model's own code reads it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from node.kernels.batch import DeviceTokens
from node.text.layers.linear import Absent, Embedding, Linear
from node.text.models.transformers.definition import Unsupported


class PackedWeight:
    """It can be multiplied by, or looked up in. Any other use raises, so none can go wrong silently."""

    def __init__(self, layer: Linear | Embedding | Absent) -> None:
        self._layer = layer
        if not isinstance(layer, Absent):
            self._layer = replace(layer, matrix=replace(layer.matrix, bias=None, lora=None))
        self.device = layer.kernels.device
        self.dtype = layer.kernels.activation_dtype  # since models cast activations to their weights' type

    def _cast(self, *_: object, **__: object) -> Self:
        return self

    to = type = float = _cast

    def __matmul__(self, columns: Tensor) -> Tensor:
        return self._multiply(columns.mT).mT

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: object, arguments: Any, options: Any = None) -> Tensor:
        methods: dict[object, Callable[..., Tensor]] = {
            functional.linear: cls._multiply,
            functional.embedding: cls._look_up,
        }
        if function not in methods:
            raise Unsupported(f"it gives a layer's weight to {function.__name__}")
        x, weight, *rest = arguments
        return methods[function](weight, x, *rest, **options or {})

    def _multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if isinstance(self._layer, Embedding):
            raise Unsupported("it multiplies by its embedding table")
        return self._layer(x) if bias is None else self._layer(x) + bias

    def _look_up(self, ids: Tensor, **_: object) -> Tensor:
        assert isinstance(self._layer, Embedding)
        out = torch.empty(ids.numel(), self._layer.matrix.inputs, dtype=self.dtype, device=self.device)
        self._layer.into(DeviceTokens(ids.flatten()), out)
        return out.view(*ids.shape, -1)


def set_weight(module: Any, weight: PackedWeight) -> None:
    del module.weight  # torch lets only a parameter replace a parameter
    module.weight = weight
