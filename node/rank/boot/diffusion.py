"""Loads an image rank, and warms it up."""

from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from adapter.payload import Payload
from node.diffusion.lora.library import pipeline_library
from node.diffusion.runner import ImageRunner
from node.diffusion.scheduler import ImageScheduler
from node.process.messages import Boot
from node.rank.boot.loaded import Loaded, card_id

BLOCK_TOKENS = 64  # latent tokens


def load(boot: Boot, identity: Payload, progress: Callable[[str], None]) -> Loaded:
    settings = boot.settings.model
    if boot.group:
        from node.diffusion.sharded import lead_image

        runner, lead = lead_image(boot)
        followers = lead.followers
    else:
        runner, followers = ImageRunner(Path(boot.folder), settings, boot.spec), []
        progress("preparing kernels")
        runner.compile()
    loras = pipeline_library(runner.packing, settings.lora, restarted=boot.restarted) if settings.lora else None
    progress("warming up")
    runner.warm_up()
    card = runner.card
    identity = structs.replace(identity, block_size=BLOCK_TOKENS, layout=runner.dtype_name, card_id=card_id(card))
    # Only the rows of one step are on the device at a time. The blocks bound how much work waits here, where the
    # router can no longer reorder it: as much as every slot filled with an image of twice the usual side.
    usual = card.tokens(card.width, card.height, card.video.frames if card.video else None)
    blocks = settings.kv_blocks or settings.max_batch * identity.blocks_for(4 * usual)
    identity = structs.replace(identity, max_block_num=blocks, max_input_token_num=blocks * BLOCK_TOKENS)
    scheduler = ImageScheduler(identity, settings.max_batch, card, runner.batch_tokens)
    return Loaded(runner, scheduler, card, runner.summary, followers=followers, loras=loras)
