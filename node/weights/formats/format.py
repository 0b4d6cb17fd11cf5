"""What a quantized safetensors format must tell, and how the tensors of its layers become a `Source`."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from node.settings import StartupError
from node.weights.formats.safetensors_files import FLOATS, Raw
from node.weights.quantized import Quantized
from node.weights.source import AGAIN, Source, Stored

SCALES = (*FLOATS, "F8_E4M3", "F8_E8M0", "U8")

# Calibrated for activations and for the KV cache. Baton scales activations within each token, as it meets them.
_NOT_FOR_WEIGHTS = re.compile(r"(\.|_proj_)(input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point)$")


class Found(NamedTuple):
    name: str  # as its 16-bit weight would have
    shape: tuple[int, ...]
    read: Callable[[], Quantized]  # raises ValueError
    transposed: bool = False  # as `Stored` has these
    read_some: Callable[[range], Quantized] | None = None


class Tensors(dict[str, Raw]):
    """Those that no layer has taken yet."""

    def take(self, name: str, *dtypes: str, axes: tuple[int, ...] | None = None) -> Raw:
        """`axes` are the numbers of axes that it may have."""
        if name not in self:
            raise ValueError(f"{name} is missing")
        tensor = self.pop(name)
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} is {tensor.dtype}, not {' or '.join(dtypes)}")
        if 0 in tensor.shape or (axes and len(tensor.shape) not in axes):
            raise ValueError(f"{name} has shape {tensor.shape}")
        return tensor

    def take_if_there(self, name: str, *dtypes: str) -> Raw | None:
        return self.take(name, *dtypes) if name in self else None


class Format(Protocol):
    """A struct of the fields of a quantization_config. Those that Baton can't follow fail to convert to it."""

    def find(self, name: str, tensors: Tensors) -> Found | None:
        """If `name` holds a layer's codes, takes all the tensors of its weight. Raises ValueError if they disagree."""


def misfit(*tensors: Raw | None) -> ValueError:
    shapes = ", ".join(f"{each.name.rpartition('.')[2]} {each.shape}" for each in tensors if each)
    return ValueError(f"the shapes {shapes} do not fit the checkpoint's quantization config")


def to_source(raw: dict[str, Raw], format: Format | None) -> Source:
    source, left = Source(), Tensors(raw)
    if format is None:
        if packed := next((tensor for name, tensor in raw.items() if name.endswith((".qweight", "_packed"))), None):
            raise StartupError(
                f"{packed.name} in {packed.path} is quantized, but config.json has no quantization_config. "
                "If the folder has a quantize_config.json, put its contents there, with a quant_method."
            )
        return {name: tensor.stored() for name, tensor in raw.items()}
    for name, codes in raw.items():
        try:
            found = format.find(name, left) if name in left else None
            if found and found.name in left:
                raise ValueError(f"{found.name} is there too")
        except ValueError as why:
            raise _refusal(codes, why) from None
        if found:
            read, some = partial(_read, codes, found.read), found.read_some and partial(_read, codes, found.read_some)
            source[found.name] = Stored(codes.path, found.shape, read, found.transposed, read_some=some)
    for name, tensor in left.items():
        if not _NOT_FOR_WEIGHTS.search(name):
            # AutoGPTQ gave every layer a bias, of zeros where the model has none.
            padded = name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in raw
            source[name] = tensor.stored(spare=padded and not tensor.read().any())
    return source


def _read(codes: Raw, read: Callable[..., Quantized], *held: range) -> Quantized:
    try:
        return read(*held)
    except ValueError as why:
        raise _refusal(codes, why) from None


def _refusal(codes: Raw, why: ValueError) -> StartupError:
    return StartupError(f"Can't read {codes.name} in {codes.path}: {why}. {AGAIN}")
