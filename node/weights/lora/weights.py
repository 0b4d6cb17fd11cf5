"""An adapter's weights, checked against its config, and named by their content."""

import hashlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from node.settings import StartupError
from node.weights.lora.config import CONFIG, LoraConfig, read_lora_config
from node.weights.lora.locate import WEIGHTS
from node.weights.source import AGAIN

# Trainers that save peft's state as it is in memory leave the adapter's own name, such as "default", in each key.
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.[^.]+)?\.weight")
FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64


class Update(NamedTuple):
    """What an adapter adds to one linear layer: `scale * b @ a`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


class LoraWeights(NamedTuple):
    config: LoraConfig
    updates: dict[str, Update]  # by the layer's path in the model that it was trained on
    digest: str


def read_lora(folder: Path) -> LoraWeights:
    config, halves = read_lora_config(folder), dict[str, dict[str, Tensor]]()
    for key, tensor in map_copy(folder / WEIGHTS)[0].items():
        if not (match := _KEY.fullmatch(key)):
            raise StartupError(
                f"It holds {key}, which is no linear layer's lora_A or lora_B. Baton can't adapt embeddings or replace "
                "weights. Merge it into its base with peft's merge_and_unload, and serve the result as a model."
            )
        if halves.setdefault(match[1], {}).setdefault(match[2], tensor) is not tensor:
            raise StartupError(f"It holds several adapters' weights for {match[1]}. Save one with save_pretrained.")
    if not halves:
        raise StartupError(f"{folder / WEIGHTS} holds no tensors. {AGAIN}")
    updates = {path: _update(path, halves[path], config) for path in sorted(halves)}
    return LoraWeights(config, updates, digest_of(updates))


def digest_of(updates: dict[str, Update]) -> str:
    digest = hashlib.sha256()
    for path, (a, b, scale) in updates.items():
        digest.update(f"{path} {scale!r} {a.dtype} {b.dtype} {list(a.shape)} {list(b.shape)}".encode())
        for tensor in (a, b):
            digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def map_copy(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Views of a private copy, which has no name and ends with them, and the file's metadata.

    So a trainer may overwrite its files, and adapters that are not in use take room on disk rather than in memory.
    """
    try:
        with tempfile.NamedTemporaryFile(prefix="baton-lora-") as copy:
            shutil.copyfile(path, copy.name)
            with safe_open(copy.name, "pt", backend="mmap") as file:
                return {key: file.get_slice(key)[...] for key in file.offset_keys()}, file.metadata() or {}
    except OSError as error:
        raise StartupError(f"Can't copy {path} to {tempfile.gettempdir()}: {error.strerror or error}.") from None
    except SafetensorError as error:
        raise StartupError(f"Can't read {path}: {error}. {AGAIN}") from None


def _update(path: str, halves: dict[str, Tensor], config: LoraConfig) -> Update:
    if missing := {"A", "B"} - halves.keys():
        raise StartupError(f"It lacks lora_{min(missing)} of {path}. {AGAIN}")
    a, b, rank = halves["A"], halves["B"], config.rank(path)
    if a.dim() != 2 or b.dim() != 2 or a.dtype not in FLOATS or b.dtype not in FLOATS or not a.numel() * b.numel():
        raise StartupError(f"Its weights for {path} are {a.dtype} {list(a.shape)}, and not a linear layer's.")
    if len(a) != rank or b.shape[1] != rank:
        raise StartupError(
            f"Its weights for {path} are {list(a.shape)} and {list(b.shape)}, but {CONFIG} gives it rank {rank}. "
            "Check that the config belongs to these weights."
        )
    if config.names(path) is False:
        raise StartupError(f"It has weights for {path}, which target_modules in {CONFIG} leaves out.")
    if not (a.isfinite().all() and b.isfinite().all()):
        raise StartupError(f"Its weights for {path} are NaN or infinite. Its training may have diverged.")
    return Update(a, b, config.scale(path))
