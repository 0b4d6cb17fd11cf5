"""FP8 with a scale for each block, as DeepSeek and Qwen publish it, or for each tensor or channel."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from node.weights.config_files import Size
from node.weights.formats.codes import PER_CHANNEL, PER_TENSOR, Block, scaled
from node.weights.formats.format import SCALES, Found, Tensors, misfit
from node.weights.quantized import Method

DEFAULT_BLOCK = Block(128, 128)
# Whatever its name, a scale is multiplied by. Stacked experts have no ".weight" for it to follow.
_SCALE_SUFFIXES = "_scale_inv", "_scale", "_weight_scale"


class Fp8(Struct, frozen=True):
    weight_block_size: tuple[Size, Size] | None = None
    fmt: Literal["e4m3"] | None = None
    expert_dtype: Literal["fp8"] | None = None

    def find(self, name: str, tensors: Tensors) -> Found | None:
        given = self.weight_block_size
        return find_fp8(name, tensors, [Block(*given)] if given else [PER_TENSOR, PER_CHANNEL, DEFAULT_BLOCK])


def find_fp8(name: str, tensors: Tensors, blocks: Iterable[Block]) -> Found | None:
    """The shape of its scales tells which of the `blocks` it has."""
    if tensors[name].dtype != "F8_E4M3" or name.endswith(_SCALE_SUFFIXES):
        return None
    codes = tensors.take(name, "F8_E4M3", axes=(2, 3))
    if not (names := [name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in tensors]):
        raise ValueError("its scales are missing")
    scales = tensors.take(names[0], *SCALES)
    if not (fitting := [block for block in blocks if block.fits(codes.shape, scales.shape)]):
        raise misfit(codes, scales)
    return Found(name, codes.shape, lambda: scaled(Method.FP8, codes.read(), fitting[0], scales.read()))
