"""Loads a vision model's tower: for an encode rank, which has nothing else, or beside the text model."""

import logging
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from adapter.card import TextCard
from adapter.payload import ENCODE_PROTOCOL, Payload
from adapter.roles import Role
from node.process.messages import Boot
from node.rank.boot.loaded import Loaded, card_id
from node.settings import StartupError
from node.text.vision.encode_scheduler import EncodeScheduler
from node.text.vision.runner import PictureRunner
from node.weights.checkpoint import Checkpoint

log = logging.getLogger("baton.rank")

ACTIVATION_BYTES = 2**30  # what a tower is left on a GPU, beside the cache
_NO_CARD = TextCard(context_length=0, vocab_size=0, tokenizer="", generates=False)  # routers read the other ranks'


def load(boot: Boot, identity: Payload, progress: Callable[[str], None]) -> Loaded:
    """An encode rank."""
    settings, runner = boot.settings.model, load_pictures(boot)
    assert runner is not None
    identity = structs.replace(
        identity, protocol=ENCODE_PROTOCOL, processor=runner.tower.name, card_id=card_id(_NO_CARD), max_loras=0
    )
    scheduler = EncodeScheduler(identity, settings.max_batch, runner.speed, settings.picture_cache_bytes)
    summary = f"{str(runner.tower.dtype).removeprefix('torch.')}, a tower of {runner.tower.weight_bytes >> 20:,} MiB"
    return Loaded(runner, scheduler, _NO_CARD, summary, prepare=runner.prepare, expand=runner.expand)


def load_pictures(boot: Boot) -> PictureRunner | None:
    """A model whose pictures can't be served still serves text, unless a flag shows that pictures are wanted."""
    folder, settings = Path(boot.folder), boot.settings.model
    if not (settings.pictures and Checkpoint(folder).has_tower):
        return None
    from node.text.models.transformers.definition import Unsupported
    from node.text.vision.tower import Tower
    from node.text.vision.wiring import try_tower

    try:
        tower = Tower(folder, settings, boot.spec.device)
        return PictureRunner(tower, *try_tower(tower))
    except Exception as error:  # a family's own code may raise anything
        why = str(error) if isinstance(error, Unsupported | StartupError) else f"its tower fails with {error!r}"
    if boot.spec.role is Role.ENCODE or settings.processor:
        raise StartupError(f"{boot.model_name} can't take pictures: {why.rstrip('.')}.")
    log.warning("%s is served for text alone: %s", boot.model_name, why)
    return None


def beside_tower(boot: Boot, pictures: PictureRunner | None) -> Boot:
    """With the memory that is left for the text model. On a GPU, its profile finds the tower's weights."""
    if pictures is None:
        return boot
    taken = pictures.tower.weight_bytes if boot.spec.device == "cpu" else ACTIVATION_BYTES
    return structs.replace(boot, spec=structs.replace(boot.spec, memory=boot.spec.memory - taken))
