"""Loads a text rank, and warms it up."""

import time
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from adapter.handoff import Cells
from adapter.payload import Payload
from adapter.roles import Stage
from adapter.work import TextWork
from node.handoff.cache_memory import CacheMemory
from node.process.messages import Boot
from node.rank.boot.loaded import Loaded, card_id
from node.settings import StartupError
from node.text.runner import TextRunner
from node.text.scheduler import TextScheduler
from node.text.step import Row, TextStep

WARM_UP_TOKENS = 32  # of the first prompt
REALISTIC = 4  # a step this many times as long as the shortest prompt shows the speed of prefill


def load(boot: Boot, identity: Payload, progress: Callable[[str], None]) -> Loaded:
    folder, settings, memory = Path(boot.folder), boot.settings.model, CacheMemory(boot)
    if boot.group:
        from node.text.sharded import lead_text

        model, lead, blocks = lead_text(boot)
        runner = TextRunner(folder, settings, boot.spec, memory.allocate, model, blocks)
        whole, cells, followers = model.whole_shape, model.cells, lead.followers
    else:
        runner = TextRunner(folder, settings, boot.spec, memory.allocate)
        whole, followers = runner.cache.shape, []
        cells = Cells((0, whole.layers), (0, whole.kv_heads))
    store, blocks = memory.store(runner.cache, cells), runner.cache.blocks
    # Peers see the unsharded cache, so that ranks pair however each is split.
    identity = structs.replace(
        identity,
        block_size=settings.block_size,
        max_block_num=blocks,
        block_bytes=whole.block_bytes,
        max_input_token_num=runner.card.context_length,
        layout=whole.layout,
        card_id=card_id(runner.card),
        segment=None if followers else store.shard.segment,
    )
    progress("warming up")
    speeds, eager_seconds = _warm_up(runner, identity, settings.max_batch_tokens)
    scheduler = TextScheduler(identity, settings.max_batch, speeds, settings.max_batch_tokens, eager_seconds)
    summary = f"{runner.summary}, cache of {blocks * settings.block_size:,} tokens"
    return Loaded(runner, scheduler, runner.card, summary, store, runner.prepare, followers)


def _warm_up(runner: TextRunner, identity: Payload, step_tokens: int) -> tuple[dict[Stage, float], float]:
    """Measures the terms of `StepCost`. A decode rank may never get a prompt with which to correct them.

    A GPU computes a short prompt as fast as two tokens, so the prompt doubles until its tokens are most of the step.
    """
    longest = min(step_tokens, identity.max_input_token_num, identity.max_block_num * identity.block_size)
    decode, shortest = _time_step(runner, identity, 1), _time_step(runner, identity, min(2, longest))
    length = min(WARM_UP_TOKENS, longest)
    while (seconds := _time_step(runner, identity, length)) < REALISTIC * shortest and length < longest:
        length = min(2 * length, longest)
    speeds = {Stage.PREFILL: length / max(seconds - shortest, seconds / 4), Stage.DECODE: 1 / decode}
    return speeds, max(shortest - decode, 0.0)


def _time_step(runner: TextRunner, identity: Payload, length: int) -> float:
    """The better of two runs, since the first of each size may compile kernels or fault pages in."""
    prompt = [token % runner.card.vocab_size for token in range(length)]
    work = TextWork(prompt, max_tokens=1, embed=not runner.card.generates)
    step = TextStep([Row("warm-up", work, prompt, 0, list(range(identity.blocks_for(length))), last=True)])
    times = []
    for _ in range(2):
        began = time.perf_counter()
        (result,) = runner.run(step)
        times.append(time.perf_counter() - began)
        runner.release("warm-up")
        if result.error:
            raise StartupError(f"The warm-up request failed: {result.error}")
    return min(times)
