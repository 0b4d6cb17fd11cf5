"""Reads the small files of a checkpoint folder as editors save them, with a byte order mark or CRLF."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from node.settings import StartupError

T = TypeVar("T")
Json = dict[str, Any]
Size = Annotated[int, msgspec.Meta(gt=0)]


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise StartupError(f"Can't read {path}: {error.strerror}. Check the folder, or download it again.") from error
    except UnicodeError as error:
        raise StartupError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def read_json(path: Path, *, optional: bool = False) -> Json:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON ({error}). Mend it, or download it again.") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def as_struct(fields: Json, shape: type[T], path: Path) -> T:
    """`path` is the file that holds the fields. A number may be written as a string."""
    try:
        return msgspec.convert(fields, shape, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} has a bad value: {error}.") from None


def read_struct(path: Path, shape: type[T], *, optional: bool = False) -> T:
    return as_struct(read_json(path, optional=optional), shape, path)


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The text model's part of a multimodal config.json, or else all of it."""
    text = config.get("text_config")
    return text if isinstance(text, dict) else config


def is_quantized(config: Mapping[str, Any]) -> bool:
    parts = config, text_config(config)
    return any(part.get("quantization_config") or part.get("compression_config") for part in parts)


def unstated_dtype(config: Mapping[str, Any]) -> str:
    """For a config.json that names none, as gpt-oss's does not."""
    return "bfloat16" if is_quantized(config) else "float32"


@contextmanager
def without_bom(folder: Path) -> Iterator[Path]:
    """The folder as transformers can read it: if a JSON file has a byte order mark, a linked copy that has none."""
    marked = {path for path in folder.glob("*.json") if _has_bom(path)}
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="baton-") as scratch:
        for path in folder.iterdir():
            if path in marked:
                Path(scratch, path.name).write_text(read_text(path), encoding="utf-8")
            else:
                Path(scratch, path.name).symlink_to(path.resolve())
        yield Path(scratch)


def _has_bom(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"
