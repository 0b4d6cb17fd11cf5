"""Feed-forward blocks: one gated MLP, or a mixture of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from node.kernels.interface import ExpertStacks, Kernels, as_rows
from node.settings import Sharding, StartupError
from node.text.layers.linear import Linear, RowLinear
from node.text.layers.part import Part


def check_experts(experts: int, sharding: Sharding) -> None:
    """Raises StartupError unless every holder gets some of a layer's experts. They need not divide evenly."""
    if sharding.moe_dp > 1 and not experts:
        raise StartupError(f"--moe-dp {sharding.moe_dp} needs a model with experts, and this has none. Leave it out.")
    if sharding.ep <= experts < sharding.expert_holders * sharding.ep:
        holders = sharding.holders
        fitting = (n for n in range(1, holders + 1) if holders % n == 0 and holders // n * sharding.ep <= experts)
        raise StartupError(
            f"{sharding} deals the model's {experts} experts out {sharding.expert_holders * sharding.ep} ways. "
            f"These would work: --moe-dp {', '.join(map(str, fitting))}."
        )


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Linear
    down: RowLinear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.gate_up(x))


@dataclass(frozen=True, slots=True)
class Experts:
    """Two grouped products over stacked weights. A worker holds some of the experts, and some channels of each."""

    kernels: Kernels
    part: Part
    stacks: ExpertStacks
    count: int  # of the whole layer's experts

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are [tokens, experts for each token]."""
        x, dispatch = as_rows(x, self.stacks.up.inputs), self.part.dispatch
        mixed = dispatch(x, chosen, weights, self.count, self._mix) if dispatch else self._mix(x, chosen, weights)
        self.part.sum(mixed)
        return mixed

    def _mix(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return self.kernels.mix(x, self.stacks, chosen, weights)


@dataclass(frozen=True, slots=True)
class Mixture:
    """Experts behind a softmax router."""

    router: Linear
    experts: Experts
    per_token: int
    renormalize: bool  # the chosen experts' routing weights sum to one

    def __call__(self, x: Tensor) -> Tensor:
        weights, chosen = self.router(x).softmax(dim=-1, dtype=torch.float32).topk(self.per_token)
        if self.renormalize:
            weights /= weights.sum(dim=-1, keepdim=True)
        return self.experts(x, chosen, weights)
