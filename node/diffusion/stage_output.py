"""Named tensors as bytes: what one stage hands to the next."""

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, contiguous_format

Tensors = dict[str, Tensor]


def pack(tensors: Tensors) -> bytes:
    # Copies, since safetensors refuses tensors that share memory.
    return save({name: each.to("cpu", copy=True, memory_format=contiguous_format) for name, each in tensors.items()})


def unpack(stage_output: bytes | None) -> Tensors:
    if stage_output is None:
        raise ValueError("the stage before this one handed over nothing; run the work's stages in order")
    try:
        return load(stage_output)
    except (SafetensorError, KeyError) as error:  # KeyError: a dtype that torch lacks
        raise ValueError(f"{len(stage_output)} bytes that should hold tensors are damaged: {error}") from error


def take(tensors: Tensors, name: str, shape: tuple[int, ...]) -> Tensor:
    found = tuple(tensors[name].shape) if name in tensors else None
    if found != shape:
        raise ValueError(f"{name} should have the shape {shape}, not {found}; it belongs to another request or model")
    return tensors[name]


def nest(group: str, tensors: Tensors) -> Tensors:
    return {f"{group}.{name}": tensor for name, tensor in tensors.items()}


def select(group: str, tensors: Tensors) -> Tensors:
    """The inverse of `nest`."""
    return {name.removeprefix(f"{group}."): each for name, each in tensors.items() if name.startswith(f"{group}.")}
