"""A folder's safetensors, each tensor as it is stored."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open
from torch import Tensor

from node.settings import StartupError
from node.weights.config_files import Json, read_json
from node.weights.source import AGAIN, Stored

FLOATS = ("F32", "BF16", "F16")


@dataclass(frozen=True, slots=True)
class Raw:
    name: str
    path: Path
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    file: safe_open

    def read(self) -> Tensor:
        """If the file is mapped, this is a view, and nothing has been read yet."""
        try:
            tensor: Tensor = self.file.get_slice(self.name)[...]
        except (OSError, SafetensorError) as error:
            raise StartupError(f"Can't read {self.name} in {self.path}: {error}. {AGAIN}") from None
        return tensor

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
    for path in shards:
        file = _open(path, sliced)
        for name in file.offset_keys():
            if name in tensors and name not in homes:
                raise StartupError(f"Both {tensors[name].path} and {path.name} hold {name}. {AGAIN}")
            if name in tensors and folder / homes[name] != path:
                continue
            header = file.get_slice(name)
            tensors[name] = Raw(name, path, header.get_dtype(), tuple(header.get_shape()), file)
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


def _open(path: Path, sliced: bool) -> safe_open:
    try:
        # A mapping keeps the file resident beside the repacked weights, but pread reads a slice's whole tensor.
        return safe_open(path, "pt", backend="mmap" if sliced else "pread")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Can't read {path}: {error}. {AGAIN}") from None
