"""Loads a text rank, and warms it up."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from adapter.cache_groups import FULL_ONLY, blocks_within
from adapter.payload import Payload
from adapter.roles import Stage
from adapter.work import TextWork
from node.cache.holders import Holders
from node.cache.scratch import Scratch
from node.handoff.annex import AnnexStore
from node.handoff.cache_memory import CacheMemory
from node.process.messages import Boot
from node.rank.boot.loaded import Loaded, card_id
from node.rank.boot.vision import beside_tower, load_pictures
from node.settings import StartupError
from node.text.cache_share import CacheShare
from node.text.loading import load_whole
from node.text.lora.library import text_library
from node.text.runner import TextRunner
from node.text.scheduler import TextScheduler
from node.text.speculation.head import HeadProposer
from node.text.speculation.policy import DepthPolicy
from node.text.step import Row, TextStep
from node.text.vision_scheduler import VisionScheduler

WARM_UP_TOKENS = 32  # of the first prompt
REALISTIC = 4  # a step this many times as long as the shortest prompt shows the speed of prefill


def load(boot: Boot, identity: Payload, progress: Callable[[str], None]) -> Loaded:
    boot = beside_tower(boot, pictures := load_pictures(boot))
    folder, settings, memory = Path(boot.folder), boot.settings.model, CacheMemory(boot)
    if boot.group:
        from node.text.sharded import lead_text

        loaded, lead = lead_text(boot, memory)
        followers, expert_tokens = lead.followers, lead.expert_tokens
    else:
        loaded, followers = load_whole(folder, boot.draft, settings, boot.spec, memory.allocate), []
        expert_tokens = {}
    runner, proposer = TextRunner(folder, settings, loaded, pictures), loaded.proposer
    store = memory.store(runner.cache, CacheShare.of(runner.model).cells)
    if isinstance(proposer, HeadProposer):
        store = replace(store, annex=AnnexStore(proposer.annex_name, proposer.annex, runner.cache.layout))
    identity = structs.replace(
        describe_cache(identity, runner),
        card_id=card_id(runner.card),
        segment=None if followers else store.shard.segment,
        speculation=proposer.name if proposer else "",
        processor=pictures.tower.name if pictures else "",
    )
    loras, text_only = None, set[str]() if pictures else None
    if settings.lora:
        loras = text_library(runner.model, boot.folder, settings.lora, restarted=boot.restarted, text_only=text_only)
    progress("warming up")
    if runner.card.generates:
        runner.index_vocabulary()
    speeds, eager_seconds = _warm_up(runner, identity, settings.max_batch_tokens)
    policy = DepthPolicy(proposer.max_depth, runs_model=proposer.runs_model) if proposer else None
    make: Callable[..., TextScheduler] = TextScheduler
    if pictures:
        speeds[Stage.ENCODE], bidirectional = pictures.speed, any(pictures.format.wiring.bidirectional)
        make = partial(
            VisionScheduler,
            cache_bytes=settings.picture_cache_bytes,
            bidirectional=bidirectional,
            text_only=() if text_only is None else text_only,
        )
    stages = boot.settings.sharding.pp
    scheduler = make(identity, settings.max_batch, speeds, settings.max_batch_tokens, eager_seconds, policy, stages)
    scheduler.metrics.watch_experts(lambda: scheduler.labels, expert_tokens)
    cache = "FP8 cache" if settings.kv_cache_dtype == "fp8" else "cache"
    summary = f"{runner.summary}, {cache} of {identity.max_block_num * settings.block_size:,} tokens"
    summary += f" on each of {identity.replicas} replicas" if identity.replicas > 1 else ""
    summary += f", --speculate {proposer.name}" if proposer else ""
    summary += f", {identity.max_loras} LoRA slots of rank {settings.lora.max_rank}" if settings.lora else ""
    summary += ", pictures" if pictures else ""
    expand = pictures.expand if pictures else None
    return Loaded(runner, scheduler, runner.card, summary, store, runner.prepare, followers, loras, expand)


def describe_cache(identity: Payload, runner: TextRunner) -> Payload:
    layout, length, holders = runner.cache.layout, runner.card.context_length, Holders.of(runner.model.part.sharding)
    pages = holders.room(len(runner.cache.pages), layout.groups)
    share, grouped = CacheShare.of(runner.model), layout.groups != FULL_ONLY
    return structs.replace(
        identity,
        block_size=layout.block_size,
        max_block_num=blocks_within(layout.groups, pages, -(-length // layout.block_size)),
        max_input_token_num=length,
        layout=share.layout,
        page_order=layout.order,
        block_bytes=share.page_bytes,
        cache_groups=layout.groups if grouped else (),
        max_page_num=pages if grouped else 0,
        replicas=holders.replicas,
        stripes=holders.stripes,
        stripe_pages=len(runner.cache.pages) if holders.total > 1 else 0,
    )


def _warm_up(runner: TextRunner, identity: Payload, step_tokens: int) -> tuple[dict[Stage, float], float]:
    """Measures the terms of `StepCost`. A decode rank may never get a prompt with which to correct them.

    A GPU computes a short prompt as fast as two tokens, so the prompt doubles until its tokens are most of the step.
    """
    longest = min(step_tokens, identity.max_input_token_num, identity.max_block_num * identity.block_size)
    decode, shortest = _time_step(runner, 1), _time_step(runner, min(2, longest))
    length = min(WARM_UP_TOKENS, longest)
    while (seconds := _time_step(runner, length)) < REALISTIC * shortest and length < longest:
        length = min(2 * length, longest)
    _warm_up_proposer(runner)
    speeds = {Stage.PREFILL: length / max(seconds - shortest, seconds / 4), Stage.DECODE: 1 / decode}
    return speeds, max(shortest - decode, 0.0)


def _warm_up_proposer(runner: TextRunner) -> None:
    """A first proposal compiles kernels, and would make speculation look too slow to go on with."""
    if runner.proposer and runner.proposer.runs_model and runner.card.context_length > 4:
        work, scratch = TextWork([0, 0], max_tokens=4), _scratch(runner, 4)
        runner.run(TextStep([Row("warm-up", work, [0, 0], 0, scratch.tables, True, scratch.states(0, 2), depth=2)]))
        runner.release("warm-up")


def _scratch(runner: TextRunner, tokens: int) -> Scratch:
    return Scratch(runner.cache.layout, tokens, holders=Holders.of(runner.model.part.sharding))


def _time_step(runner: TextRunner, length: int) -> float:
    """The better of two runs, since the first of each size may compile kernels or fault pages in."""
    prompt = [token % runner.card.vocab_size for token in range(length)]
    work = TextWork(prompt, max_tokens=1, embed=not runner.card.generates)
    scratch = _scratch(runner, length)
    step = TextStep([Row("warm-up", work, prompt, 0, scratch.tables, last=True, states=scratch.states(0, length))])
    times = []
    for _ in range(2):
        began = time.perf_counter()
        (result,) = runner.run(step)
        times.append(time.perf_counter() - began)
        runner.release("warm-up")
        if result.error:
            raise StartupError(f"The warm-up request failed: {result.error}")
    return min(times)
