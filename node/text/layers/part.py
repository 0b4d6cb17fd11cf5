"""Which layers, heads, channels and experts of a model a worker holds, and how workers join their results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from node.linear.lora.paging import paging_group
from node.settings import Sharding
from node.text.layers.dispatch import Dispatch


def _share(total: int, ways: int, index: int) -> range:
    return range(index * total // ways, (index + 1) * total // ways)


def _aligned_share(total: int, ways: int, index: int) -> range:
    """It begins where a quantized weight's groups do, unless that would make one share 5% larger than its due."""
    fitting = (size for size in (128, 64, 32) if -(-total // (size * ways)) * size * ways <= 1.05 * total)
    size = next(fitting, 16 if total >= 16 * ways else 1)
    groups = _share(-(-total // size), ways, index)
    return range(groups.start * size, min(groups.stop * size, total))


def _across_holders(sharding: Sharding, size: int) -> "dist.ProcessGroup":
    """Groups the workers that have the same place in `size` neighbouring holders, and gives this worker's group."""
    by_holder = torch.arange(sharding.workers).view(-1, size, sharding.tp)
    group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(by_holder.mT.flatten(0, 1).tolist())[0]
    return group


@dataclass(frozen=True)
class Part:
    """Workers are numbered by pipeline stage, then by holder, then by their place among its `tp` workers.

    A stage is the workers that share consecutive layers. It has one holder, unless --dp-attention or --cp give it more.
    """

    sharding: Sharding
    worker: int
    group: "dist.ProcessGroup | None" = None  # the `tp` workers of its holder
    paging_group: "dist.ProcessGroup | None" = None  # all the rank's workers, for the threads that page adapters in
    # These two join it to the workers at its place in other holders of its stage, if there are any.
    context_group: "dist.ProcessGroup | None" = None  # the `cp` that share its requests
    dispatch: Dispatch | None = None  # those that share its copy of the experts

    @classmethod
    def joined(cls, sharding: Sharding, worker: int, *, pages_loras: bool = False) -> Self:
        """Every worker of the rank must call this."""
        group = dist.new_subgroups(sharding.tp)[0]
        paging = paging_group() if pages_loras else None
        sizes = sharding.cp, sharding.expert_holders
        across = {size: _across_holders(sharding, size) for size in sorted(set(sizes) - {1})}
        context, experts = map(across.get, sizes)
        dispatch = Dispatch(sharding, worker % sharding.tp, experts) if sharding.holders > 1 else None
        return cls(sharding, worker, group, paging, context, dispatch)

    @property
    def tp_rank(self) -> int:
        return self.worker % self.sharding.tp

    @property
    def holder(self) -> int:
        return self.sharding.holder_of(self.worker)

    @property
    def stage(self) -> int:
        return self.worker // self.sharding.stage_workers

    def peer(self, stage: int) -> int:
        """The worker at this one's place in another pipeline stage."""
        return self.worker + (stage - self.stage) * self.sharding.stage_workers

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == self.sharding.pp - 1

    def layers(self, count: int) -> range:
        return _share(count, self.sharding.pp, self.stage)

    def share(self, count: int) -> range:
        """This worker's tensor-parallel slice of the vocabulary, or of heads that `tp` divides."""
        return _share(count, self.sharding.tp, self.tp_rank)

    def channels(self, count: int) -> range:
        """This worker's share of an MLP's channels."""
        return _aligned_share(count, self.sharding.tp, self.tp_rank)

    def heads(self, count: int, kv_count: int) -> tuple[range, range]:
        """Its query heads, and the KV heads that they read, for any `tp`. Both are empty if there are too few."""
        group, tp, kv_heads = count // kv_count, self.sharding.tp, self.kv_heads(kv_count)
        if kv_count >= tp:
            return range(kv_heads.start * group, kv_heads.stop * group), kv_heads
        sharers = [rank for rank in range(tp) if rank * kv_count // tp == kv_heads.start]
        own, first = _share(group, len(sharers), sharers.index(self.tp_rank)), kv_heads.start * group
        return range(first + own.start, first + own.stop), kv_heads[: len(own)]

    def kv_heads(self, count: int) -> range:
        """With fewer KV heads than workers, each worker holds a replica of the head that its queries read."""
        share = self.share(count)
        return range(share.start, max(share.stop, share.start + 1))

    def experts(self, count: int) -> range:
        """They are dealt out to the holders that share a copy of them, and then within each holder by --ep."""
        holders, ep = self.sharding.expert_holders, self.sharding.ep
        return _share(count, holders * ep, self.holder % holders * ep + self.tp_rank % ep)

    def expert_channels(self, count: int) -> range:
        return _aligned_share(count, self.sharding.tp // self.sharding.ep, self.tp_rank // self.sharding.ep)

    def sum(self, x: Tensor) -> None:
        """Adds up the holder's `x`, in place."""
        if self.sharding.tp > 1:
            dist.all_reduce(x, group=self.group)

    def send(self, x: Tensor, stage: int) -> None:
        """To its peer in that stage. A CPU waits until the peer takes it."""
        dist.send(x, self.peer(stage))

    def receive(self, out: Tensor, stage: int) -> Callable[[], object]:
        """From its peer in that stage. The returned function waits for it: on a GPU, only the stream does."""
        work = dist.irecv(out, self.peer(stage))
        assert work is not None
        return work.wait

    def gather(self, x: Tensor, width: int) -> Tensor:
        """[rows, width], from each worker's `share` of the columns."""
        if (tp := self.sharding.tp) == 1:
            return x
        padded = torch.nn.functional.pad(x, (0, -(-width // tp) - x.shape[1]))
        shares = [torch.empty_like(padded) for _ in range(tp)]
        dist.all_gather(shares, padded, self.group)
        return torch.cat([share[:, : len(_share(width, tp, rank))] for rank, share in enumerate(shares)], 1)


WHOLE = Part(Sharding(), 0)
