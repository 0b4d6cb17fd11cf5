"""Turns a model's config and the flags for GPUs into layouts to simulate. It imports torch."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from adapter.roles import Role
from baton.options import lists
from baton.options.sharding import MAX_WORKERS, ShardingOptions
from baton.options.simulate import GPU_LINK_SPEED, CostOptions, GpuOptions
from baton.simulate.costs import Costs, tier_costs
from baton.simulate.layout import Layout
from baton.simulate.model import config_folder, read_sizes, refusal
from baton.simulate.roofline import Worker, rank_costs
from baton.simulate.search import Estimate, Option, mixed_layouts, split_layouts
from baton.simulate.sizes import Gpu, ModelSizes
from baton.trace import Record
from node.engine.batch_limits import gpu_limits
from node.settings import ModelSettings, Sharding, StartupError
from node.text.cache_size import NCCL_BYTES, NON_TORCH_BYTES
from router.settings import DispatchSettings

MAX_GPUS = 1024
MAX_STAGES = 8  # of a pipeline, unless a flag asks for more
SPLITS = 3  # ways to divide the GPUs between prefill and decode that are simulated
_FLAGS = "tp", "pp", "ep", "cp", "dp-attention", "moe-dp"


def plan_for(
    source: str,
    flags: GpuOptions,
    rank: CostOptions,
    block_size: int,
    records: Sequence[Record],
    dispatch: DispatchSettings,
) -> tuple[str, list[Layout]]:
    """A description of the model, and the layouts."""
    totals = lists.counts(flags.gpus, "--gpus", MAX_GPUS)
    asked = {
        Role.PREFILL: [_read_sharding(text, "--prefill-layout") for text in flags.prefill_layout or ()],
        Role.DECODE: [_read_sharding(text, "--decode-layout") for text in flags.decode_layout or ()],
    }
    memory = flags.gpu_memory_gib * 2**30 * flags.gpu_memory_utilization
    link_speed = rank.link_speed or GPU_LINK_SPEED
    gpu = Gpu(flags.arithmetic, flags.bandwidth, memory, link_speed, flags.host_link_speed, flags.gpus_per_host)
    settings = ModelSettings(
        dtype=flags.dtype,
        quantization=flags.quantization,
        kv_cache_dtype=flags.kv_cache_dtype,
        max_model_len=flags.max_model_len,
        block_size=block_size,
    )
    with config_folder(source) as folder:
        model, estimate = read_sizes(folder, settings), Estimate(records, dispatch)
        model = replace(model, context_length=min(model.context_length, flags.max_model_len or model.context_length))
        refusal_of = cache(partial(refusal, folder, settings))
        wanted = [*asked[Role.PREFILL], *asked[Role.DECODE]]
        searched = list(_shardings(model, totals[-1]))
        costs = {each: _costs(model, gpu, each, rank, block_size) for each in [*searched, *wanted]}
        for sharding in wanted:
            if why := refusal_of(sharding):
                raise StartupError(why)
            if not costs[sharding]:
                raise StartupError(
                    f"{str(sharding) or 'One GPU'} leaves no room for a cache: {_weights(model, gpu, sharding)}"
                )

        options = {
            role: {each: estimate.option(role, fitting) for each, fitting in costs.items() if fitting}
            for role in (Role.PREFILL, Role.DECODE, Role.MIXED)
        }
        # A node's check is slow, so only the winners are put to it. The search is repeated without those that fail.
        while True:
            layouts = _search(options, asked, totals)
            chosen = {ranks.sharding for layout in layouts for ranks in layout.ranks.values()}
            if not (refused := {each for each in chosen if refusal_of(each)}):
                break
            for of_role, sharding in itertools.product(options.values(), refused):
                del of_role[sharding]
    if not layouts:
        what = "a prefill rank and a decode rank with those flags" if wanted else "one rank"
        raise StartupError(
            f"--gpus {totals[-1]} is too few for {what}. The model has {model} Add GPUs, or quantize it."
        )
    return f"{source} has {model}", list({str(layout): layout for layout in layouts}.values())


def _search(
    options: dict[Role, dict[Sharding, Option]], asked: dict[Role, list[Sharding]], totals: list[int]
) -> list[Layout]:
    """Each sharding that was asked for is paired with each of the other role's, or else with the best."""
    prefills, decodes = (
        [[options[role][each]] for each in shardings] or [list(options[role].values())]
        for role, shardings in asked.items()
    )
    splits, layouts = max(SPLITS // (len(prefills) * len(decodes)), 1), []
    for gpus in totals:
        for senders, receivers in itertools.product(prefills, decodes):
            layouts += split_layouts(senders, receivers, gpus, splits)
        if not any(asked.values()):
            layouts += mixed_layouts(list(options[Role.MIXED].values()), gpus)
    return layouts


def _read_sharding(text: str, flag: str) -> Sharding:
    sizes = {}
    for item in lists.items(re.sub(r"\s+(?=[0-9])", "=", re.sub(r"\s*=\s*", "=", text))) or [""]:
        name, _, size = item.lower().lstrip("-\u2013\u2014").replace("_", "-").partition("=")
        if name not in _FLAGS or not re.fullmatch(r"[1-9][0-9]{0,3}", size):
            raise StartupError(f"{flag} takes sizes of {', '.join(_FLAGS)}, such as tp=8,pp=2, not {item!r}.")
        sizes[name.replace("-", "_")] = int(size)
    return ShardingOptions(**sizes).sharding()  # type: ignore[arg-type]


def _shardings(model: ModelSizes, gpus: int) -> Iterator[Sharding]:
    """All that a node's flags allow, with sizes that are powers of two. A pipeline may have any length."""
    powers = [2**each for each in range(min(gpus, MAX_WORKERS).bit_length())]
    of_experts = powers if model.expert_count else [1]
    for tp, pp, cp, dp, copies in itertools.product(powers, range(1, MAX_STAGES + 1), powers, of_experts, of_experts):
        for ep in sorted({1, tp} & {*of_experts}) if tp * pp * cp * dp <= gpus else ():
            with suppress(StartupError):
                yield ShardingOptions(tp=tp, pp=pp, ep=ep, cp=cp, dp_attention=dp, moe_dp=copies).sharding()


def _costs(model: ModelSizes, gpu: Gpu, sharding: Sharding, rank: CostOptions, block_size: int) -> Costs | None:
    """With a node's own batch limits, and the memory that is left beside a step's."""
    room = gpu.memory - Worker(model, gpu, sharding).weight_bytes
    requests, tokens = gpu_limits(room) or (ModelSettings().max_batch, ModelSettings().max_batch_tokens)
    requests, tokens = rank.max_batch or requests, rank.max_batch_tokens or tokens
    # A layer's intermediates are some tens of hidden states wide, and the float32 logits exist in a few copies.
    activations = 32 * tokens * model.hidden_bytes + 16 * requests * model.vocab_size
    room -= activations + NON_TORCH_BYTES + NCCL_BYTES * (sharding.workers > 1)
    limits = Costs(
        acceptance=rank.acceptance,
        draft_seconds=rank.draft_seconds,
        block_size=block_size,
        max_batch=requests,
        max_batch_tokens=tokens,
        tiers=tier_costs(rank),
        sharding=sharding,
    )
    return rank_costs(model, gpu, room, limits)


def _weights(model: ModelSizes, gpu: Gpu, sharding: Sharding) -> str:
    own = Worker(model, gpu, sharding).weight_bytes
    return f"a worker has {own / 2**30:,.1f} GiB of weights, and may fill {gpu.memory / 2**30:,.1f}. Split it further."
