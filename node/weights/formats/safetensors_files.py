"""A folder's safetensors, each tensor as it is stored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from safetensors import SafetensorError, safe_open
from torch import Tensor

from node.process.machine import return_freed_memory
from node.settings import StartupError
from node.weights.config_files import Json, read_json
from node.weights.source import AGAIN, Stored

FLOATS = ("F32", "BF16", "F16")
_MAPPED_BYTES = 8 * 2**20  # are handed out of one mapping, after which the file is opened anew


class Files:
    """Whole tensors are read. For slices the file is mapped, so that only their pages are."""

    def __init__(self, sliced: bool) -> None:
        self._backend: Literal["mmap", "pread"] = "mmap" if sliced else "pread"
        self._opened: dict[Path, safe_open] = {}
        self._mapped_bytes = 0

    def open(self, path: Path) -> safe_open:
        if path not in self._opened:
            try:
                self._opened[path] = safe_open(path, "pt", backend=self._backend)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Can't read {path}: {error}. {AGAIN}") from None
        return self._opened[path]

    def read(self, path: Path, name: str) -> Tensor:
        if self._mapped_bytes > _MAPPED_BYTES:  # pages stay resident until their mapping's last tensor has gone
            self._opened, self._mapped_bytes = {}, 0
            return_freed_memory()
        try:
            tensor: Tensor = self.open(path).get_slice(name)[...]
        except (OSError, SafetensorError) as error:
            raise StartupError(f"Can't read {name} in {path}: {error}. {AGAIN}") from None
        self._mapped_bytes += tensor.nbytes * (self._backend == "mmap")
        return tensor


@dataclass(frozen=True, slots=True)
class Raw:
    name: str
    path: Path
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    files: Files

    def read(self) -> Tensor:
        """If the file is mapped, this is a view, and nothing has been read yet."""
        return self.files.read(self.path, self.name)

    def stored(self, *, spare: bool = False) -> Stored:
        """As a tensor that is no part of a quantized weight."""
        return Stored(self.path, self.shape, self._read_plain, spare=spare)

    def _read_plain(self) -> Tensor:
        # Other tensors may rightly hold whole numbers, such as a table of positions.
        if self.dtype not in (*FLOATS, "F64") and self.name.endswith((".weight", ".bias", "_proj")):
            raise StartupError(
                f"{self.name} in {self.path} is {self.dtype}, which no quantization_config in config.json explains. "
                "Check that the config belongs to these weights."
            )
        return self.read()


def read_safetensors(folder: Path, config: Json, sliced: bool) -> dict[str, Raw]:
    return read_shards(folder, *_shards(folder, config), sliced)


def read_shards(folder: Path, shards: list[Path], homes: dict[str, str], sliced: bool) -> dict[str, Raw]:
    """`homes` settles which file counts for a tensor that several hold."""
    tensors: dict[str, Raw] = {}
    files = Files(sliced)
    for path in shards:
        file = files.open(path)
        for name in file.offset_keys():
            if name in tensors and name not in homes:
                raise StartupError(f"Both {tensors[name].path} and {path.name} hold {name}. {AGAIN}")
            if name in tensors and folder / homes[name] != path:
                continue
            header = file.get_slice(name)
            tensors[name] = Raw(name, path, header.get_dtype(), tuple(header.get_shape()), files)
    return tensors


def _shards(folder: Path, config: Json) -> tuple[list[Path], dict[str, str]]:
    """The files that transformers would load, and which of them the index gives for each tensor.

    Others, such as consolidated.safetensors, repeat them.
    """
    stem = Path(str(config.get("transformers_weights") or "model.safetensors")).name.removesuffix(".index.json")
    single, index = folder / stem, folder / f"{stem}.index.json"
    if single.exists():
        return [single], {}
    if not index.exists():
        raise StartupError(f"{folder} has neither {single.name} nor {index.name}. Save the weights as safetensors.")
    try:
        homes = msgspec.convert(read_json(index).get("weight_map"), dict[str, str])
    except msgspec.ValidationError as error:
        raise StartupError(f"{index} has a bad weight_map: {error}. {AGAIN}") from None
    return [folder / name for name in sorted(set(homes.values()))], homes
