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
from node.kernels.batch import Batch
from node.kernels.device import download
from node.parallel.calls import Call, Done, Forward, Logits
from node.parallel.group import join_group
from node.parallel.lead import Lead
from node.process.messages import Boot
from node.text.cache_share import CacheShare
from node.text.cache_size import count_pages
from node.text.layers.part import Part
from node.text.models.model import Model, load_model


class LeadModel:
    """The lead's shard. It looks like a whole model to the runner, and repeats each call on the followers."""

    def __init__(self, shard: Model, lead: Lead) -> None:
        self._shard, self._lead = shard, lead

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shard, name)

    def forward(self, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
        rows = [
            (batch.tokens[span.first : span.first + span.length], span.start, [list(table) for table in span.tables])
            for span in batch.spans
        ]
        with self._lead.calling(Forward(rows, [list(span.states) for span in batch.spans], list(wanted))):
            return self._shard.forward(batch, cache, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        with self._lead.calling(Logits(len(hidden))) if self._shard.part.sharding.tp > 1 else nullcontext():
            return _logits(self._shard, hidden.contiguous())


def lead_text(boot: Boot) -> tuple[Model, Lead, int]:
    """Returns once the followers have joined. The int is the number of pages that every worker has room for."""
    shard, pages = _load(boot)
    lead = Lead(boot)
    return LeadModel(shard, lead), lead, pages


def follow_text(boot: Boot) -> tuple[Callable[[Call], Done], Store]:
    model, pages = _load(boot)
    memory = CacheMemory(boot)
    cache = Cache(model.cache_layout, pages, boot.spec.device, memory.allocate)

    def handle(call: Call) -> Done:
        match call:
            case Forward():
                rows = ((tokens, start, *tables) for tokens, start, tables in call.rows)
                model.forward(Batch(rows, call.states), cache, call.wanted)
                if cache.device.type != "cpu":
                    download(cache.device)()  # wait for the KV: after `Done`, the lead may offer these blocks
            case Logits() if model.has_head:
                _logits(model, torch.empty(call.rows, model.hidden_size, device=cache.device))
        return Done()

    return handle, memory.store(cache, CacheShare.of(model).cells)


@torch.inference_mode()
def _logits(shard: Model, hidden: Tensor) -> Tensor:
    """Of the lead's `hidden`. The workers of the first pipeline stage each hold a share of the output head."""
    if shard.part.sharding.tp > 1:
        dist.broadcast(hidden, 0, shard.part.group)
    return shard.logits(hidden)


def _load(boot: Boot) -> tuple[Model, int]:
    assert boot.group is not None
    settings = boot.settings.model
    join_group(boot)
    part = Part.joined(boot.settings.sharding, boot.group.worker)
    model = load_model(Path(boot.folder), settings, boot.spec.device, part)
    context_length = min(settings.max_model_len or model.context_length, model.context_length)
    pages = torch.tensor(count_pages(model, context_length, settings, boot.spec.memory))
    dist.all_reduce(pages, dist.ReduceOp.MIN)
    return model, int(pages)
