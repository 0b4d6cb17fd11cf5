"""Quantizes a 16-bit weight, from its values alone."""

import torch
from torch import Tensor
from torch.nn import functional

from node.weights.quantized import Method, Quantized, Weight, dense, narrowed, warn_once

GROUP = 32  # of the integer methods; FP8 has a scale for each row, which a GPU's scaled product needs
_CHUNK = 2**16  # values at a time, whose copies stay in the CPU's cache
_FP8_MAX = 448.0


def quantize(weight: Tensor, method: Method) -> Quantized:
    """To INT8, INT4 or FP8."""
    *outer, inputs = weight.shape
    group = inputs if method is Method.FP8 else GROUP
    rows, groups = weight.reshape(-1, inputs), -(-inputs // group)
    codes, scales = torch.empty(rows.shape, dtype=torch.int8), torch.empty(len(rows), groups)
    for start in range(0, len(rows), height := -(-_CHUNK // inputs)):
        values = functional.pad(rows[start : start + height].float(), (0, -inputs % group)).view(-1, groups, group)
        rounded, scale = _ROUND[method](values)
        codes[start : start + height], scales[start : start + height] = rounded.flatten(1)[:, :inputs], scale[..., 0]
    return Quantized(method, codes.view(weight.shape), group, scales.view(*outer, groups))


def cut_inputs(weight: Weight, own: range) -> Weight:
    """A worker's share of a row-parallel layer."""
    try:
        return narrowed(weight, own, -1)
    except ValueError as why:
        warn_once(f"--tp cuts through a layer's groups ({why}). Such layers are rounded to int8, which takes memory.")
        return quantize(narrowed(dense(weight), own, -1), Method.INT8)


def _over(values: Tensor, scale: Tensor) -> Tensor:
    return values / scale.where(scale != 0, 1)


def _fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    scale = values.abs().amax(-1, keepdim=True) / _FP8_MAX
    return _over(values, scale).to(torch.float8_e4m3fn).view(torch.int8), scale


def _int8(values: Tensor) -> tuple[Tensor, Tensor]:
    scale = values.abs().amax(-1, keepdim=True) / 127
    return _over(values, scale).round_(), scale


def _int4(values: Tensor) -> tuple[Tensor, Tensor]:
    """The largest value takes the code -8, which has no positive twin. Then the scale is fitted to the codes."""
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    codes = _over(values, low.where(-low > high, high) / -8).round_().clamp_(-8, 7)
    weighted = values.square().mul_(codes)  # an error in a large weight costs more
    return codes, _over((weighted * values).sum(-1, keepdim=True), (weighted * codes).sum(-1, keepdim=True))


_ROUND = {Method.FP8: _fp8, Method.INT8: _int8, Method.INT4: _int4}
