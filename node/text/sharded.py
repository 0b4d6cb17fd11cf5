"""Loads one worker's shard of a text model, and keeps the followers in step with the lead's runner."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from node.cache.layout import Cache
from node.handoff.cache_memory import CacheMemory
from node.handoff.store import Store
from node.kernels.batch import Batch, DeviceTokens
from node.linear.lora.paging import follow_paging
from node.parallel.calls import Call, Done, Forward, Logits
from node.parallel.group import join_group
from node.parallel.lead import Lead, ending_the_rank
from node.process.messages import Boot
from node.settings import StartupError
from node.text.cache_share import CacheShare
from node.text.cache_size import Budget
from node.text.graphs import with_graphs
from node.text.layers.part import Part
from node.text.loading import LoadedModel, plan_memory
from node.text.lora.library import pager_of
from node.text.models.model import Model, load_model
from node.text.pipeline import Arrival, run_stage
from node.text.speculation.model_proposer import ModelProposer
from node.text.wide import HolderModel, WideModel


class LeadModel:
    """The lead's shard. It looks like a whole model to the runner, and repeats each call on the followers."""

    def __init__(self, shard: Model, lead: Lead) -> None:
        self._shard, self._lead = shard, lead

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shard, name)

    def forward(self, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
        return self.start(batch, cache, wanted)()

    def start(self, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Arrival:
        rows = [
            (batch.tokens[span.first : span.first + span.length], span.start, [list(table) for table in span.tables])
            for span in batch.spans
        ]
        states, on_device = [list(span.states) for span in batch.spans], isinstance(batch.tokens, DeviceTokens)
        pictures = list(batch.shifts), batch.pictures[0] if batch.pictures else None
        with self._lead.sending(Forward(rows, states, list(wanted), on_device, list(batch.loras), *pictures)) as number:
            arrival = _forward(self._shard, batch, cache, wanted)
        self._lead.expert_tokens[0] = _expert_tokens(self._shard)

        def arrive() -> Tensor:
            self._lead.wait(number)
            with ending_the_rank():
                return arrival()

        return arrive

    def logits(self, hidden: Tensor) -> Tensor:
        # Later pipeline stages may be busy with other steps, and have no part in this, so nothing waits for them.
        with self._lead.sending(Logits(len(hidden))) if self._shard.part.sharding.tp > 1 else nullcontext():
            return _logits(self._shard, hidden.to(self._shard.kernels.activation_dtype).contiguous())


def lead_text(boot: Boot, memory: CacheMemory) -> tuple[LoadedModel, Lead]:
    """Returns once the followers have joined. The lead alone has the proposer, and all of it."""
    shard, cache, proposer = _load(boot, memory)
    model = LeadModel(shard, lead := Lead(boot))
    if isinstance(proposer, ModelProposer):
        proposer.start(model, len(cache.pages) * boot.settings.sharding.holders)
    return LoadedModel(model, cache, proposer), lead


def follow_text(boot: Boot) -> tuple[Callable[[Call], Done], Store]:
    memory = CacheMemory(boot)
    model, cache, _ = _load(boot, memory)

    if boot.settings.model.lora:
        follow_paging(lambda: pager_of(model))

    def handle(call: Call) -> Done:
        match call:
            case Forward():
                batch = Batch(((tokens, start, *tables) for tokens, start, tables in call.rows), call.states)
                batch.loras, batch.shifts = call.loras, call.shifts
                if slots := call.slots:
                    shape = len(slots.indices), slots.wiring.features
                    batch.pictures = (
                        slots,
                        torch.empty(shape, dtype=model.kernels.activation_dtype, device=cache.device),
                    )
                if call.tokens_follow:
                    batch.tokens = DeviceTokens(torch.empty(len(batch), dtype=torch.int64, device=cache.device))
                _forward(model, batch, cache, call.wanted)
                return Done(expert_tokens=_expert_tokens(model))
            case Logits() if model.has_head and not model.part.holder:
                dtype = model.kernels.activation_dtype
                _logits(model, torch.empty(call.rows, model.hidden_size, dtype=dtype, device=cache.device))
        return Done()

    return handle, memory.store(cache, CacheShare.of(model).cells)


@torch.inference_mode()
def _forward(shard: Model, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Arrival:
    if isinstance(batch.tokens, DeviceTokens):
        batch.tokens = DeviceTokens(batch.tokens.ids.long().contiguous())
        dist.broadcast(batch.tokens.ids, 0)
    if batch.pictures:
        dist.broadcast(batch.pictures[1], 0)
    if shard.part.sharding.pp > 1:
        return (
            shard.start(batch, cache, wanted)
            if isinstance(shard, WideModel)
            else run_stage(shard, batch, cache, wanted)
        )
    hidden = shard.forward(batch, cache, wanted)
    _meet_on(cache.device)  # once the lead's step has ended it may offer these blocks, so all must have written them
    return lambda: hidden


def _expert_tokens(shard: Model) -> list[int]:
    return shard.part.dispatch.expert_tokens() if shard.part.dispatch and not shard.part.tp_rank else []


def _meet_on(device: torch.device) -> None:
    """A barrier between the workers' GPUs, for which no host waits. CPUs have ended a call when they answer it."""
    if device.type != "cpu":
        dist.all_reduce(torch.zeros(1, device=device))


@torch.inference_mode()
def _logits(shard: Model, hidden: Tensor) -> Tensor:
    """Of the lead's `hidden`. The workers of the first pipeline stage each hold a share of the output head."""
    if shard.part.sharding.tp > 1:
        dist.broadcast(hidden, 0, shard.part.group)
    return shard.logits(hidden)


def _load(boot: Boot, memory: CacheMemory) -> LoadedModel:
    assert boot.group is not None
    settings = boot.settings.model
    join_group(boot)
    part = Part.joined(boot.settings.sharding, boot.group.worker, pages_loras=bool(boot.settings.model.lora))
    model = load_model(Path(boot.folder), settings, boot.spec.device, part)
    _check_same_kernels(model)
    holder = HolderModel(model) if part.sharding.holders > 1 else None
    model = holder or model
    _meet_on(model.kernels.device)  # NCCL takes its memory at first use, which must come before the cache is sized
    if boot.group.worker:
        proposer, fitting = None, Budget(model, settings, boot.spec.memory).pages()
    else:
        proposer, fitting = plan_memory(Path(boot.folder), boot.draft, settings, model, boot.spec.memory)
    dist.all_reduce(pages := torch.tensor(fitting), dist.ReduceOp.MIN)
    cache = Cache(model.cache_layout, int(pages), boot.spec.device, memory.allocate)
    model = holder.widened(cache, settings) if holder else with_graphs(model, cache, settings)
    return LoadedModel(model, cache, proposer)


def _check_same_kernels(model: Model) -> None:
    """Workers that record graphs would wait for ever for one that doesn't, and a rank's pages have one order."""
    kernels, shares = model.kernels, [torch.zeros(2, dtype=torch.int64) for _ in range(dist.get_world_size())]
    dist.all_gather(shares, own := torch.tensor([int(kernels.recordable), int(kernels.page_order == "tiled")]))
    if others := [worker for worker, share in enumerate(shares) if not share.equal(own)]:
        raise StartupError(
            f"Worker {model.part.worker} has the kernels {kernels}, but worker {others[0]} has others. "
            "Give their hosts the same packages, or pass --kernels torch."
        )
