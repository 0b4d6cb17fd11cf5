"""The values that blocks pass to each other, as bytes. They cross sockets, so only plain data is written or read."""

from typing import Any

import msgspec
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from node.diffusion import stage_output


class Opaque(ValueError):
    """A value that is not plain data, such as a model's cache."""


class Flat:
    """A value as a tree of lists and numbers, whose `[kind, content]` pairs refer to its tensors by place."""

    def __init__(self, value: object) -> None:
        self.tensors: list[Tensor] = []
        self.tree = self._flatten(value)

    def same_as(self, other: "Flat") -> bool:
        return self.tree == other.tree and all(map(_equal, self.tensors, other.tensors))

    def copied(self) -> "Flat":
        """Safe from changes that are made in place."""
        self.tensors = [tensor.clone() for tensor in self.tensors]
        return self

    def _flatten(self, value: object) -> Any:
        match value:
            case np.generic():
                return value.item()
            case None | bool() | int() | float() | str():
                return value
            case list() | tuple():
                return ["list" if isinstance(value, list) else "tuple", [*map(self._flatten, value)]]
            case dict():
                return ["dict", [self._flatten(pair) for pair in value.items()]]
            case torch.dtype():
                return ["dtype", str(value).removeprefix("torch.")]
            case torch.device():
                return ["device", None]
            case Tensor():
                return self._refer("tensor", value)
            case np.ndarray():
                return self._refer("array", torch.tensor(value))
            case torch.Generator():
                return self._refer("generator", value.get_state())
            case Image.Image():
                return self._refer("picture", torch.tensor(np.asarray(value)))
        raise Opaque(f"a {type(value).__name__} can't go from one rank to another")

    def _refer(self, kind: str, tensor: Tensor) -> Any:
        self.tensors.append(tensor)
        return [kind, str(len(self.tensors) - 1)]


def pack(value: object) -> bytes:
    flat = Flat(value)
    tensors = {str(place): tensor for place, tensor in enumerate(flat.tensors)}
    return msgspec.msgpack.encode((flat.tree, stage_output.pack(tensors)))


def unpack(data: bytes, device: torch.device) -> Any:
    """Raises ValueError if the bytes are damaged."""
    try:
        tree, tensors = msgspec.msgpack.decode(data, type=tuple[Any, bytes])
        return _build(tree, stage_output.unpack(tensors), device)
    except (msgspec.DecodeError, LookupError, TypeError, RuntimeError) as error:
        raise ValueError(f"{len(data)} bytes that should hold a pipeline's state are damaged: {error}") from error


def _build(tree: Any, tensors: stage_output.Tensors, device: torch.device) -> Any:
    match tree:
        case ["list" | "tuple" | "dict" as kind, list(items)]:
            built = [_build(item, tensors, device) for item in items]
            return dict(built) if kind == "dict" else tuple(built) if kind == "tuple" else built
        case ["dtype", str(name)] if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        case ["device", None]:
            return device
        case ["tensor", name]:
            return tensors[name].to(device)
        case ["array", name]:
            return tensors[name].numpy()
        case ["generator", name]:
            return torch.Generator("cpu").set_state(tensors[name])
        case ["picture", name]:
            return Image.fromarray(tensors[name].numpy())
        case None | bool() | int() | float() | str():
            return tree
    raise TypeError("a value is of no known kind")


def _equal(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.device) == (other.dtype, other.device) and torch.equal(one, other)
