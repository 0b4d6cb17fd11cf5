"""What the runner needs of a text model, and which implementation a checkpoint gets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from torch import Tensor

from node.cache.kv_cache import TILE
from node.cache.layout import Cache, CacheLayout
from node.kernels.batch import Batch
from node.linear.lora.targets import Target
from node.settings import ModelSettings, Sharding, StartupError
from node.text.layers.inbox import Inbox
from node.text.layers.linear import Embedding
from node.text.layers.part import WHOLE, Part
from node.text.models.decoder import Decoder, supports
from node.text.models.decoder_config import check_sharding, parse_config
from node.text.models.execution import Execution
from node.weights.config_files import Json
from node.weights.formats.choice import read_config
from node.weights.formats.gguf.names import is_gguf
from node.weights.formats.quantization_config import read_format


class Model(Execution, Protocol):
    part: Part
    cache_layout: CacheLayout  # of this worker's share
    whole_layout: CacheLayout  # as it would be with one worker
    vocab_size: int
    hidden_size: int
    layer_count: int
    embedding: Embedding | None  # this worker's share, if it has one
    inbox: Inbox | None  # on a pipeline stage after the first, `forward` reads this in place of the tokens
    context_length: int
    weight_bytes: int
    has_head: bool
    lora_targets: list[Target]

    def forward(self, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
        """Writes to the cache, and gives the `wanted` tokens' final hidden states, [wanted, hidden_size].

        A pipeline stage before the last gives the next one's input instead.
        """

    def tap(self, layers: Sequence[int]) -> None:
        """Has `forward` append these layers' inputs to each of its rows. `layer_count` is the last layer's output."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [rows, vocab_size], which the caller may overwrite."""


def load_model(folder: Path, settings: ModelSettings, device: str, part: Part = WHOLE) -> Model:
    own = runs_on_decoder(folder, settings, part.sharding)
    if not is_gguf(folder) and not any(folder.glob("*.safetensors")):
        raise StartupError(
            f"{folder} has no safetensors weights. Pickled ones (.bin, .pt) can run code, so Baton never loads them. "
            "Convert them with transformers' save_pretrained."
        )
    if own:
        return Decoder(folder, settings, device, part)
    from node.text.models.transformers.model import TransformersModel  # importing transformers takes seconds

    return TransformersModel(folder, settings, device, part)


def served_length(model: Model, settings: ModelSettings) -> int:
    return min(settings.max_model_len or model.context_length, model.context_length)


def check_config(folder: Path, settings: ModelSettings, sharding: Sharding) -> int:
    """Gives the model's context length, or raises StartupError if it can't run. It needs no weights."""
    if runs_on_decoder(folder, settings, sharding):
        return parse_config(read_config(folder)).context_length
    from node.text.models.transformers.definition import read_definition
    from node.text.models.transformers.dry_run import dry_run

    definition = read_definition(folder, settings)
    dry_run(definition, Part(sharding, 0), traces=not settings.has_own_layout(sharding))
    return definition.context_length


def runs_on_decoder(folder: Path, settings: ModelSettings, sharding: Sharding) -> bool:
    config = read_config(folder)
    _check_basics(folder, config, settings)
    if settings.model_impl == "transformers" or (settings.model_impl == "auto" and not supports(config)):
        return False
    check_sharding(parse_config(config), sharding)
    return True


def _check_basics(folder: Path, config: Json, settings: ModelSettings) -> None:
    if not isinstance(config.get("model_type"), str):
        raise StartupError(f"{folder / 'config.json'} has no model_type. Name a checkpoint that transformers saved.")
    read_format(folder, config)
    if settings.block_size <= 0 or settings.block_size % TILE:
        raise StartupError(f"The block size is {settings.block_size}. Use a positive multiple of {TILE}.")
