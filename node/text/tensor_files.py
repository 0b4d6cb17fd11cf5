"""Reads a folder's safetensors one tensor at a time, and keeps account of those not yet read.

Tensors are read, not mapped: they are repacked at once, and a mapping would keep the whole file resident beside them.
"""

import math
from pathlib import Path

import msgspec
import torch
from msgspec import Struct
from torch import Tensor

from node.settings import StartupError

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_AGAIN = "Download the checkpoint again."


class _Entry(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(Struct):
    weight_map: dict[str, str]


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unread: dict[str, tuple[Path, int, _Entry]] = {}
        for path in _shards(folder):
            base, entries = _header(path)
            for name, entry in entries.items():
                if name in self._unread:
                    raise StartupError(f"Both {self._unread[name][0]} and {path.name} hold {name}. {_AGAIN}")
                self._unread[name] = path, base, entry

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int, rows: range | None = None) -> Tensor:
        """With `rows`, only that much of the first axis is read."""
        if name not in self._unread:
            raise StartupError(f"{self._folder} lacks the tensor {name}, which its config.json calls for. {_AGAIN}")
        path, base, entry = self._unread.pop(name)
        if entry.dtype not in _DTYPES:
            raise StartupError(f"{name} in {path} is {entry.dtype}. Use a checkpoint that is not quantized.")
        if entry.shape != shape:
            raise StartupError(f"{name} in {path} has shape {entry.shape}, but config.json implies {shape}. {_AGAIN}")
        dtype, (start, end) = _DTYPES[entry.dtype], entry.data_offsets
        rows, row_bytes = range(shape[0]) if rows is None else rows, math.prod(shape[1:]) * dtype.itemsize
        raw = torch.empty(len(rows) * row_bytes, dtype=torch.uint8)
        with path.open("rb") as file:
            file.seek(base + max(start, 0) + rows.start * row_bytes)
            if start < 0 or end - start != shape[0] * row_bytes or file.readinto(raw.numpy().data) != len(raw):
                raise StartupError(f"{path} is cut short or damaged at {name}. {_AGAIN}")
        return raw.view(dtype).view(len(rows), *shape[1:])

    def skip(self, *prefixes: str) -> None:
        """For tensors that another worker reads."""
        if prefixes:
            self._unread = {name: where for name, where in self._unread.items() if not name.startswith(prefixes)}

    def check_all_taken(self) -> None:
        # Older checkpoints saved the rotary frequencies, which the config determines.
        if left := sorted(name for name in self._unread if not name.endswith("rotary_emb.inv_freq")):
            raise StartupError(
                f"{self._folder} holds {len(left)} tensors that its config.json does not explain, such as {left[0]}. "
                "Check that the config belongs to these weights."
            )


def _shards(folder: Path) -> list[Path]:
    """The files that transformers would load. Others, such as consolidated.safetensors, repeat them."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise StartupError(f"{folder} has neither {single.name} nor {index.name}. Save the weights as safetensors.")
    try:
        names = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values()
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(f"Can't read {index}: {error}. {_AGAIN}") from None
    return [folder / name for name in sorted(set(names))]


def _header(path: Path) -> tuple[int, dict[str, _Entry]]:
    """Where the data begins, and the tensors by name."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > path.stat().st_size:
                raise StartupError(f"{path} is cut short, or not a safetensors file. {_AGAIN}")
            header = msgspec.json.decode(file.read(length), type=dict[str, object])
        header.pop("__metadata__", None)
        return 8 + length, msgspec.convert(header, dict[str, _Entry])
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(f"Can't read {path}: {error}. {_AGAIN}") from None
