"""compressed-tensors, which llm-compressor writes: integers of 2 to 8 bits, FP8, NVFP4 and the MX types.

The config gives each scheme a list of patterns for its layers. A layer's own types and shapes tell its scheme too, and
they can't disagree with the file.
"""

import math
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from torch import Tensor

from node.weights.config_files import Size
from node.weights.formats.codes import (
    PER_CHANNEL,
    PER_TENSOR,
    Block,
    as_scales,
    centred,
    in_group_order,
    integer_method,
    scaled,
    unpack,
    words_for,
)
from node.weights.formats.format import SCALES, Found, Tensors, misfit
from node.weights.formats.safetensors_files import FLOATS, Raw
from node.weights.quantized import Method, Quantized

_Packing = Literal[
    "dense",
    "naive-quantized",
    "int-quantized",
    "float-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
]


class _Layer(NamedTuple):
    shape: tuple[int, ...]
    codes: Raw
    scales: Raw
    zeros: Raw | None
    groups: Raw | None  # of each input, under act-order
    divisor: Raw | None  # of all the scales


class _Weights(Struct, frozen=True):
    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None

    def __post_init__(self) -> None:
        if self.num_bits not in (range(2, 9) if self.type == "int" else (4, 8)):
            raise ValueError(f"its weights are of type {self.type} with {self.num_bits} bits")

    @property
    def block(self) -> Block:
        if self.strategy == "block" and self.block_structure:
            return Block(*self.block_structure)
        if self.group_size and self.group_size > 0:
            return Block(1, self.group_size)
        return PER_CHANNEL if self.strategy == "channel" or self.group_size else PER_TENSOR

    @property
    def method(self) -> Method:
        return integer_method(self.num_bits) if self.type == "int" else Method(f"fp{self.num_bits}")

    def fits(self, layer: _Layer) -> bool:
        *outer, inputs = layer.shape
        if self.type == "int":
            widths = {"I8": inputs, "I32": words_for(inputs, self.num_bits)}
        else:
            widths = {"F8_E4M3": inputs} if self.num_bits == 8 else {"U8": inputs // 2}
        return (
            layer.codes.shape == (*outer, widths.get(layer.codes.dtype))
            and self.block.fits(layer.shape, layer.scales.shape)
            and (self.symmetric if layer.zeros is None else self._zeros_fit(layer.zeros, layer))
            and (layer.groups.shape == (inputs,) if layer.groups else self.actorder not in ("group", "dynamic", True))
            and (math.prod(layer.divisor.shape) == 1 if layer.divisor else self.strategy != "tensor_group")
        )

    def _zeros_fit(self, zeros: Raw, layer: _Layer) -> bool:
        *outer, rows, groups = self.block.grid(layer.shape)
        packed = *outer, words_for(rows, self.num_bits), groups
        return zeros.shape == (packed if zeros.dtype == "I32" else layer.scales.shape)

    def read(self, layer: _Layer) -> Quantized:
        scales, zeros, bits = as_scales(layer.scales.read()), layer.zeros.read() if layer.zeros else None, self.num_bits
        if zeros is not None and layer.zeros and layer.zeros.dtype == "I32":  # packed along the rows
            zeros = centred(unpack(zeros.mT, bits, self.block.grid(layer.shape)[-2]), bits).mT
        if zeros is not None and self.type == "float" and zeros.float().any():
            raise ValueError("its codes are floating-point numbers, yet it has zero points")
        if layer.divisor:
            scales = scales / layer.divisor.read().float()
        weight = scaled(self.method, self._codes(layer), self.block, scales, zeros)
        if layer.groups is None or ((groups := layer.groups.read()) == -1).all():  # which means that it was never set
            return weight
        return in_group_order(weight, groups)

    def _codes(self, layer: _Layer) -> Tensor:
        codes, bits = layer.codes.read(), self.num_bits
        if layer.codes.dtype == "I32":
            return centred(unpack(codes, bits, layer.shape[-1]), bits)
        half = 2 ** (bits - 1)
        if layer.codes.dtype == "I8" and not -half <= int(codes.min()) <= int(codes.max()) < half:
            raise ValueError(f"its codes do not fit in {bits} bits")
        return unpack(codes, 4) if self.method is Method.FP4 else codes


class _Scheme(Struct, frozen=True):
    weights: _Weights | None = None
    format: _Packing | None = None


class CompressedTensors(Struct, frozen=True):
    config_groups: dict[str, _Scheme] | None = None
    format: _Packing | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: Any = None
    transform_config: Any = None

    def __post_init__(self) -> None:
        if (sparsity := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise ValueError(f"its weights are stored sparse ({sparsity})")
        if self.moe_sparsity_config:
            raise ValueError("some of its experts are left out (moe_sparsity_config)")
        if self.transform_config:
            raise ValueError("its weights are rotated (transform_config)")

    def find(self, name: str, tensors: Tensors) -> Found | None:
        packed = name.endswith(".weight_packed")
        if not packed and not (name.endswith(".weight") and tensors[name].dtype in ("I8", "F8_E4M3")):
            return None
        codes = tensors.take(name, *(("I32", "U8") if packed else ("I8", "F8_E4M3")), axes=(2, 3))
        name = name.removesuffix("_packed")
        layer = _Layer(
            _shape(name, codes, tensors),
            codes,
            tensors.take(f"{name}_scale", *SCALES),
            tensors.take_if_there(f"{name}_zero_point", "I8", "I32", *SCALES),
            tensors.take_if_there(f"{name}_g_idx", "I32", "I64"),
            tensors.take_if_there(f"{name}_global_scale", *FLOATS),
        )
        schemes = (scheme.weights for scheme in (self.config_groups or {}).values() if scheme.weights)
        if not (fitting := [scheme for scheme in schemes if scheme.fits(layer)]):
            raise misfit(*layer[1:])
        # If several fit, whole groups are likelier than a short last one, and the widest codes hold the others.
        scheme = max(fitting, key=lambda each: (layer.shape[-1] % (each.block.inputs or 1) == 0, each.num_bits))
        return Found(name, layer.shape, lambda: scheme.read(layer))


def _shape(name: str, codes: Raw, tensors: Tensors) -> tuple[int, ...]:
    if codes.dtype != "I32":
        tensors.pop(f"{name}_shape", None)
        return *codes.shape[:-1], codes.shape[-1] * (2 if codes.dtype == "U8" else 1)
    shape = tuple(tensors.take(f"{name}_shape", "I64", "I32", axes=(1,)).read().tolist())
    if len(shape) != len(codes.shape):
        raise ValueError(f"{name}_shape holds {shape}")
    return shape
