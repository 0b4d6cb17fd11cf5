"""Loads one worker's shard of a text model, and keeps the followers in step with the lead's runner."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from node.cache.kv_cache import KvCache
from node.handoff.cache_memory import CacheMemory
from node.handoff.store import Store
from node.kernels.batch import Batch
from node.kernels.device import download
from node.parallel.calls import Call, Done, Forward, Logits
from node.parallel.group import join_group
from node.parallel.lead import Lead
from node.process.messages import Boot
from node.settings import StartupError
from node.text.cache_size import count_blocks
from node.text.models.decoder_config import UnsupportedConfig, parse_config
from node.text.models.model import check_checkpoint
from node.text.models.part import Part, check_sharding
from node.text.models.sharded_decoder import ShardedDecoder
from node.weights.config_files import read_json

D = TypeVar("D", bound=ShardedDecoder)


class LeadDecoder(ShardedDecoder):
    """The lead's shard. It looks like a whole model to the runner, and repeats each call on the followers."""

    lead: Lead | None = None  # None during memory profiling, when each worker makes its own calls

    def forward(self, batch: Batch, cache: KvCache, wanted: Sequence[int] | Tensor) -> Tensor:
        rows = [(batch.tokens[first : first + n], start, list(blocks)) for first, n, start, blocks in batch.spans]
        with self._calling(Forward(rows, [int(index) for index in wanted])):
            return super().forward(batch, cache, wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        with self._calling(Logits(len(hidden))) if self._tp > 1 else nullcontext():
            return super().logits(hidden)

    def _calling(self, call: Call) -> AbstractContextManager[None]:
        return self.lead.calling(call) if self.lead else nullcontext()


def lead_text(boot: Boot) -> tuple[LeadDecoder, Lead, int]:
    """Returns once the followers have joined. The int is the number of blocks that every worker has room for."""
    model, blocks = _load(boot, LeadDecoder)
    model.lead = Lead(boot)
    return model, model.lead, blocks


def follow_text(boot: Boot) -> tuple[Callable[[Call], Done], Store]:
    model, blocks = _load(boot, ShardedDecoder)
    memory = CacheMemory(boot)
    cache = KvCache(model.cache_shape, blocks, boot.spec.device, memory.allocate)

    def handle(call: Call) -> Done:
        match call:
            case Forward():
                model.forward(Batch(call.rows), cache, call.wanted)
                if cache.device.type != "cpu":
                    download(cache.device)()  # wait for the KV: after `Done`, the lead may offer these blocks
            case Logits() if model.has_head:
                model.logits(torch.empty(call.rows, model.hidden_size, device=model.device))
        return Done()

    return handle, memory.store(cache, model.cells)


def _load(boot: Boot, kind: type[D]) -> tuple[D, int]:
    assert boot.group is not None
    folder, settings, sharding = Path(boot.folder), boot.settings.model, boot.settings.sharding
    config = read_json(folder / "config.json")
    check_checkpoint(folder, config, settings)
    try:
        check_sharding(parse_config(config), sharding)
    except UnsupportedConfig as error:
        raise StartupError(f"{error} Only its models can be sharded, so serve this one without {sharding}.") from None
    join_group(boot)
    model = kind(folder, settings, boot.spec.device, Part(sharding, boot.group.worker))
    context_length = min(settings.max_model_len or model.context_length, model.context_length)
    blocks = torch.tensor(count_blocks(model, context_length, settings, boot.spec.memory))
    dist.all_reduce(blocks, dist.ReduceOp.MIN)
    return model, int(blocks)
