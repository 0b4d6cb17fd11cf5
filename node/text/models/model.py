"""What the runner needs of a text model, and which implementation a checkpoint gets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from node.cache.kv_cache import TILE, CacheShape, KvCache
from node.kernels.batch import Batch
from node.kernels.interface import Kernels
from node.settings import ModelSettings, StartupError
from node.text.models.decoder import Decoder, supports
from node.weights.config_files import Json


class Model(Protocol):
    dtype: torch.dtype
    kernels: Kernels
    cache_shape: CacheShape
    vocab_size: int
    hidden_size: int
    context_length: int
    weight_bytes: int
    has_head: bool

    def forward(self, batch: Batch, cache: KvCache, wanted: Sequence[int]) -> Tensor:
        """Writes the batch's KV, and gives the `wanted` tokens' final hidden states, float32 [wanted, hidden_size]."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [rows, vocab_size], which the caller may overwrite."""


def load_model(folder: Path, config: Json, settings: ModelSettings, device: str) -> Model:
    check_checkpoint(folder, config, settings)
    if supports(config):
        return Decoder(folder, settings, device)
    from node.text.models.transformers_model import TransformersModel  # importing transformers takes seconds

    return TransformersModel(folder, settings, device)


def check_checkpoint(folder: Path, config: Json, settings: ModelSettings) -> None:
    if not isinstance(config.get("model_type"), str):
        raise StartupError(f"{folder / 'config.json'} has no model_type. Name a checkpoint that transformers saved.")
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise StartupError(
            f"{folder} is quantized ({method or 'see its config.json'}), which Baton can't serve. "
            "Use the model's 16-bit checkpoint."
        )
    if not any(folder.glob("*.safetensors")):
        raise StartupError(
            f"{folder} has no safetensors weights. Pickled ones (.bin, .pt) can run code, so Baton never loads them. "
            "Convert them with transformers' save_pretrained."
        )
    if settings.block_size <= 0 or settings.block_size % TILE:
        raise StartupError(f"The block size is {settings.block_size}. Use a positive multiple of {TILE}.")
