"""A quantized weight, as every checkpoint format's reader gives it and every back end's `pack` takes it.

It spends a byte on each code, so that it can be cut and joined like a tensor. It lives only until it is packed.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from typing import NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor

warn_once = cache(logging.getLogger("baton.rank").warning)

MIN_GROUP = 16  # kernels change scales only at multiples of this many inputs
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Method(Enum):
    """What a code is."""

    INT4 = "int4"  # -8 to 7
    INT5 = "int5"
    INT6 = "int6"
    INT8 = "int8"
    FP4 = "fp4"  # an index in FP4_VALUES, which is the bits of an E2M1
    FP8 = "fp8"  # the bits of a float8_e4m3fn

    @property
    def bits(self) -> int:
        return int(self.value[-1])

    @property
    def is_integer(self) -> bool:
        return self.value.startswith("int")


class Scheme(NamedTuple):
    method: Method
    group: int  # neighbouring inputs that share a scale; a row's last group may be short
    affine: bool  # each group has an offset too


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix or a stack of them, in which weight = scale * code + offset."""

    method: Method
    codes: Tensor  # int8 [..., outputs, inputs]
    group: int
    scales: Tensor  # float32 [..., outputs, groups]
    offsets: Tensor | None = None  # the same
    order: Tensor | None = None  # int32 [..., inputs]: the input that each column multiplies (GPTQ's act-order)

    def __post_init__(self) -> None:
        *outer, inputs = self.shape
        shape, tables = (*outer, -(-inputs // self.group)), (self.scales, self.offsets)
        if self.codes.dtype != torch.int8 or any(x.shape != shape for x in tables if x is not None):
            raise ValueError(f"{list(self.shape)} codes in groups of {self.group} need {list(shape)} scales")
        if self.group < inputs and self.group % MIN_GROUP:
            raise ValueError(f"its scales change every {self.group} inputs, which is no multiple of {MIN_GROUP}")

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.method, self.group, self.offsets is not None)

    @property
    def unit(self) -> float:
        """A power of two, in which float16 keeps 11 bits of each scale and offset above 2**-28 of the largest."""
        ends = (end for table in (self.scales, self.offsets) if table is not None for end in table.aminmax())
        return 2.0 ** (math.frexp(max(abs(end.item()) for end in ends))[1] - 15)

    def __len__(self) -> int:
        return len(self.codes)

    def dequantize(self) -> Tensor:
        """Float32."""

        def spread(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(self.group, -1)[..., : self.shape[-1]]

        if self.method is Method.FP4:
            values = FP4_VALUES[self.codes.int()]
        else:
            values = (self.codes if self.method.is_integer else self.codes.view(torch.float8_e4m3fn)).float()
        values *= spread(self.scales)
        if self.offsets is not None:
            values += spread(self.offsets)
        if self.order is None:
            return values
        return torch.empty_like(values).scatter_(-1, self.order.long().unsqueeze(-2).expand_as(values), values)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Self:
        """`change` may pick, reorder or regroup each matrix's rows. It must leave the last axis alone."""
        offsets = None if self.offsets is None else change(self.offsets)
        return replace(self, codes=change(self.codes), scales=change(self.scales), offsets=offsets)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """As a tensor's. Raises ValueError for a cut through the inputs that the groups can't follow."""
        dim %= (last := self.codes.dim() - 1) + 1
        if length == self.shape[dim]:
            return self
        if dim < last:
            cut = self.map_rows(lambda x: x.narrow(dim, start, length))
            if self.order is None or dim == last - 1:
                return cut
            return replace(cut, order=self.order.narrow(dim, start, length))
        if self.order is not None:
            raise ValueError("its inputs are reordered (act-order)")
        codes, first = self.codes.narrow(dim, start, length), start // self.group
        if first == (start + length - 1) // self.group:
            whole, group, count = self, length, 1
        else:
            whole = self._regrouped(group := math.gcd(self.group, start))
            first, count = start // group, -(-length // group)
        scales, offsets = (x if x is None else x.narrow(dim, first, count) for x in (whole.scales, whole.offsets))
        assert scales is not None
        return replace(self, codes=codes, group=group, scales=scales, offsets=offsets)

    def _regrouped(self, group: int) -> Self:
        """The same values in smaller groups."""
        if group == self.group:
            return self
        old = torch.arange(0, self.shape[-1], group) // self.group
        offsets = None if self.offsets is None else self.offsets[..., old]
        return replace(self, group=group, scales=self.scales[..., old], offsets=offsets)


Weight = Tensor | Quantized
_W = TypeVar("_W", bound=Weight)


def narrowed(weight: _W, own: range | None, dim: int = 0) -> _W:
    """None is the whole axis."""
    return weight if own is None else cast(_W, weight.narrow(dim, own.start, len(own)))


def dense(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight


def map_rows(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    return weight.map_rows(change) if isinstance(weight, Quantized) else change(weight)


def alike(first: Weight, second: Weight) -> bool:
    """Whether joining the two costs no memory."""
    if isinstance(first, Quantized) and isinstance(second, Quantized):
        return first.scheme == second.scheme and torch.equal(_order(first), _order(second))
    return isinstance(first, Tensor) and isinstance(second, Tensor)


def join_rows(weights: Sequence[Weight]) -> Weight:
    """One after another, along the outputs. Unlike ones take the narrowest form that holds them all exactly."""
    if len(weights) == 1:
        return weights[0]
    parts = _in_one_scheme(weights)
    if not parts or not all(alike(parts[0], part) for part in parts):
        return torch.cat(_as_floats(weights), -2)
    return _joined(parts, lambda tensors: torch.cat(tensors, -2), parts[0].order)


def stack(weights: Sequence[Weight]) -> Weight:
    if not (parts := _in_one_scheme(weights)):
        return torch.stack(_as_floats(weights))
    reordered = any(part.order is not None for part in parts)
    return _joined(parts, torch.stack, torch.stack([_order(part) for part in parts]) if reordered else None)


def join_stacks(weights: Sequence[Weight]) -> Weight:
    if not (parts := _in_one_scheme(weights)):
        return torch.cat(_as_floats(weights))
    reordered = any(part.order is not None for part in parts)
    return _joined(parts, torch.cat, torch.cat([_order(part) for part in parts]) if reordered else None)


def copied(weight: Weight) -> Weight:
    """A view of a slice would keep the whole tensor in memory, or its file mapped."""
    return map_rows(weight, torch.clone)


def _as_floats(weights: Sequence[Weight]) -> list[Tensor]:
    if any(isinstance(weight, Quantized) for weight in weights):
        warn_once("Some layers that run as one are quantized in unlike ways. They are dequantized, which takes memory.")
    return [dense(weight) for weight in weights]


def _order(weight: Quantized) -> Tensor:
    *outer, _, inputs = weight.shape
    return torch.arange(inputs, dtype=torch.int32).expand(*outer, -1) if weight.order is None else weight.order


def _in_one_scheme(weights: Sequence[Weight]) -> list[Quantized]:
    """The weights in one scheme that holds them all exactly. The list is empty if there is none."""
    parts = [weight for weight in weights if isinstance(weight, Quantized)]
    methods = {part.method for part in parts}
    if len(parts) < len(weights) or (len(methods) > 1 and not all(method.is_integer for method in methods)):
        return []
    method, inputs = max(methods, key=lambda method: method.bits), parts[0].shape[-1]
    group = math.gcd(*(part.group for part in parts if part.group < inputs)) or inputs
    parts = [replace(part._regrouped(group), method=method) for part in parts]
    if any(part.offsets is not None for part in parts):
        return [part if part.offsets is not None else replace(part, offsets=0 * part.scales) for part in parts]
    return parts


def _joined(parts: list[Quantized], join: Callable[[list[Tensor]], Tensor], order: Tensor | None) -> Quantized:
    codes, scales = join([part.codes for part in parts]), join([part.scales for part in parts])
    offsets = [part.offsets for part in parts if part.offsets is not None]
    return Quantized(parts[0].method, codes, parts[0].group, scales, join(offsets) if offsets else None, order)
