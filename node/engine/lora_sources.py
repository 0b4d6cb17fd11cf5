"""Finds a node's adapters before its ranks start, so that a bad one is refused before the base model is loaded."""

import logging

from msgspec import structs
from safetensors import SafetensorError, safe_open

from node.settings import LoraSettings, NodeSettings, StartupError
from node.weights.checkpoint import Checkpoint
from node.weights.lora.config import CONFIG, read_lora_config
from node.weights.lora.locate import Located, check_is_peft, locate_lora

log = logging.getLogger("baton.engine")


def with_loras_located(settings: NodeSettings) -> NodeSettings:
    """Each source then names one commit, which a restarted rank gets too, and the highest rank is known."""
    if (lora := settings.rank.model.lora) is None:
        return settings
    adapters, ranks = [], [LoraSettings().max_rank]
    for name, source in lora.adapters:
        try:
            located = locate_lora(source)
            ranks.append(_highest_rank(located))
        except StartupError as error:
            raise StartupError(f"Can't serve the adapter {name}. {error}") from None
        adapters.append((name, located.source))
    lora = structs.replace(lora, adapters=tuple(adapters), max_rank=lora.max_rank or max(ranks))
    return settings.with_model(lora=lora)


def _highest_rank(located: Located) -> int:
    """Without peft's config, the shapes tell: a rank is the shorter of the first two axes of A and of B."""
    if located.is_peft:
        return read_lora_config(located.folder).highest_rank
    shapes = []
    for path in located.files:
        try:
            with safe_open(path, "numpy") as file:
                shapes += [file.get_slice(key).get_shape() for key in file.offset_keys() if "lora" in key]
        except (OSError, SafetensorError) as error:
            raise StartupError(f"Can't read {path}: {error}. Download it again.") from None
    return max((min(shape[:2]) for shape in shapes if len(shape) > 1), default=0)


def check_base(settings: NodeSettings, checkpoint: Checkpoint) -> None:
    if settings.rank.model.lora and checkpoint.is_encoder:
        raise StartupError(f"{settings.source} is an encoder, which takes no LoRA adapters. Merge them into it.")
    if settings.rank.model.lora and not checkpoint.is_diffusion:
        for _, source in settings.rank.model.lora.adapters:
            check_is_peft(locate_lora(source))
    if (checkpoint.folder / CONFIG).is_file():
        log.warning(
            "%s holds a LoRA adapter beside its weights, and is served without it. Unless the adapter is merged into "
            "those weights, serve it with --lora NAME=%s and ask for the model NAME.",
            *[settings.source] * 2,
        )
