"""MXFP4, as gpt-oss stores its experts: blocks of 32 FP4 codes, each with a power of two as its scale."""

from msgspec import Struct

from node.weights.formats.codes import Block, scaled, unpack
from node.weights.formats.format import Found, Tensors, misfit
from node.weights.quantized import Method, Quantized

_GROUP = 32


class Mxfp4(Struct, frozen=True):
    def find(self, name: str, tensors: Tensors) -> Found | None:
        if not name.endswith("_blocks"):
            return None
        stem = name.removesuffix("_blocks")
        codes, scales = tensors.take(name, "U8", axes=(4,)), tensors.take(f"{stem}_scales", "U8", "F8_E8M0")
        if codes.shape != (*scales.shape, _GROUP // 2):
            raise misfit(codes, scales)
        experts, outputs, groups = scales.shape

        def read(held: range = range(experts)) -> Quantized:
            own_codes, own_scales = (each.read()[held.start : held.stop] for each in (codes, scales))
            return scaled(Method.FP4, unpack(own_codes.flatten(-2), 4), Block(1, _GROUP), own_scales)

        return Found(stem, (experts, groups * _GROUP, outputs), read, transposed=True, read_some=read)
