"""Takes tokens to the holders that have their experts, and brings the results back."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from node.settings import Sharding
from node.text.layers.rows import join_bytes, pad_rows, split_bytes

NO_EXPERT = -1
MIXED_AT_ONCE = 8192  # received tokens. A holder of popular experts may get those of every other holder.

Mix = Callable[[Tensor, Tensor, Tensor], Tensor]  # `Kernels.mix` over this worker's experts


class Dispatch:
    """One worker's, for all its layers. All the workers of `group` must call it together, even with only padding."""

    def __init__(self, sharding: Sharding, tp_rank: int, group: "dist.ProcessGroup | None") -> None:
        self._ways, self._ep, self._place = sharding.expert_holders, sharding.ep, tp_rank % sharding.ep
        self._group = group
        # The rows that each holder sends, if that is agreed beforehand, as a CUDA graph needs. Otherwise they send
        # only what they must, and the host has to wait for the counts.
        self.capacity: int | None = None
        self._live: Tensor | None = None  # the step's tokens after this many are padding
        # By a layer's number of experts: the choices that named none, and then those of each.
        self._loads: dict[int, Tensor] = {}
        self._loads_on_host: dict[int, Tensor] = {}

    def begin(self, live: int, capacity: int | None) -> None:
        self.capacity = capacity
        if self._live is not None:
            self._live.fill_(live)

    def start_counting(self, device: torch.device) -> None:
        """Before any graph is recorded. Until then no token is padding, and none counts."""
        self._live = torch.zeros((), dtype=torch.int64, device=device)

    def expert_tokens(self) -> list[int]:
        """How many of this holder's tokens have chosen each expert, over all layers. A GPU's are a step behind."""
        totals = [0] * max(self._loads, default=0)
        for count, load in self._loads.items():
            if count not in self._loads_on_host:
                zeros = torch.zeros(count + 1, dtype=load.dtype)
                self._loads_on_host[count] = zeros.pin_memory() if load.is_cuda else zeros
            for expert, tokens in enumerate(self._loads_on_host[count].copy_(load, non_blocking=True).tolist()[1:]):
                totals[expert] += tokens
        return totals

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, experts: int, mix: Mix) -> Tensor:
        chosen, weights = self._count(chosen, experts).int().contiguous(), weights.contiguous()
        if self._ways == 1:
            return mix(x, chosen.long(), weights)
        if self.capacity is None:
            return self._to_owners(x, chosen, weights, experts, mix)
        return self._to_all(x, chosen, weights, self.capacity, mix)

    def _count(self, chosen: Tensor, experts: int) -> Tensor:
        """Gives the choices without those of padding."""
        if self._live is None:
            return chosen
        live = torch.arange(len(chosen), device=chosen.device) < self._live
        chosen = chosen.where(live[:, None] & (chosen < experts), NO_EXPERT)
        if experts not in self._loads:
            self._loads[experts] = self._live.new_zeros(experts + 1)
        self._loads[experts].index_add_(0, chosen.flatten() + 1, self._live.new_ones(chosen.numel()))
        return chosen

    def _to_owners(self, x: Tensor, chosen: Tensor, weights: Tensor, experts: int, mix: Mix) -> Tensor:
        """A token goes once to each holder that has any of its experts."""
        share = ((chosen + 1) * (self._ways * self._ep) - 1) // experts  # the inverse of `Part.experts`
        holder = (share // self._ep).where((chosen >= 0) & (share % self._ep == self._place), -1)
        goes = (holder == torch.arange(self._ways, device=x.device)[:, None, None]).any(2)  # [holder, token]
        dist.all_to_all_single(coming := x.new_empty(self._ways, dtype=torch.int64), goes.sum(1), group=self._group)
        sent, received = torch.stack([goes.sum(1), coming]).to("cpu").tolist()
        tokens = goes.flatten().nonzero_static(size=sum(sent))[:, 0] % len(x)

        inputs = x, chosen, weights
        rows = self._all_to_all(join_bytes(inputs)[tokens], sent, received)
        results = self._all_to_all(_mix_rows(rows, inputs, mix), received, sent)

        # A token's results are summed in the order of its choices, so that the sum does not depend on the batch.
        places = (goes.flatten().cumsum(0) - 1).view(goes.shape).T.gather(1, holder.clamp_min(0).long())
        repeated = (holder[:, :, None] == holder[:, None, :]).tril(-1).any(2)
        return pad_rows(results, len(results) + 1)[places.where(~repeated & (holder >= 0), len(results))].sum(1)

    def _to_all(self, x: Tensor, chosen: Tensor, weights: Tensor, capacity: int, mix: Mix) -> Tensor:
        inputs = pad_rows(x, capacity), pad_rows(chosen, capacity, NO_EXPERT), pad_rows(weights, capacity)
        own = join_bytes(inputs)
        rows = own.new_empty(self._ways * capacity, own.shape[1])
        dist.all_gather(list(rows.split(capacity)), own, self._group)
        sizes = [capacity] * self._ways
        results = self._all_to_all(_mix_rows(rows, inputs, mix), sizes, sizes)
        return results.view(self._ways, capacity, -1)[:, : len(x)].sum(0)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        dist.all_to_all_single(out := rows.new_empty(sum(received), rows.shape[1]), rows, received, sent, self._group)
        return out


def _mix_rows(rows: Tensor, like: tuple[Tensor, Tensor, Tensor], mix: Mix) -> Tensor:
    if not len(rows):
        return like[0][:0]
    pieces = (split_bytes(piece, like) for piece in rows.split(MIXED_AT_ONCE))
    return torch.cat([mix(x, chosen.long(), weights) for x, chosen, weights in pieces])
