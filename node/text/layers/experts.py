"""Feed-forward blocks: one gated MLP, or a mixture of them."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from node.kernels.interface import Kernels, Matrix, as_rows
from node.text.layers.linear import Linear, RowLinear
from node.text.layers.part import Part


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
    first: int  # the number of the first expert in the stacks
    up: Matrix
    down: Matrix
    activation: Callable[[Tensor], Tensor] | None = None  # unless `up` is gated, and so has it built in
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None  # of each output, given its expert's number

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are [tokens, experts for each token]."""
        groups = (chosen.long() - self.first).contiguous()
        inner, outputs = x.new_empty(groups.numel(), self.up.outputs), x.new_empty(groups.numel(), self.down.outputs)
        self.kernels.grouped_linear(as_rows(x, self.up.inputs), self.up, groups, inner)
        if self.activation:
            inner = as_rows(self.activation(inner), self.down.inputs)
        self.kernels.grouped_linear(inner, self.down, groups.view(-1, 1), outputs)
        if self.post_norm:
            outputs = self.post_norm(outputs, chosen.flatten())
        # Summed in each token's own top-k order, so that the result does not depend on the rest of the batch.
        mixed = outputs.view(*groups.shape, self.down.outputs).mul_(weights[..., None]).sum(1)
        self.part.sum(mixed)
        return mixed


@dataclass(frozen=True, slots=True)
class Mixture:
    """Experts behind a softmax router."""

    router: Linear
    experts: Experts
    per_token: int
    renormalize: bool  # the chosen experts' routing weights sum to one

    def __call__(self, x: Tensor) -> Tensor:
        weights, chosen = self.router(x).softmax(dim=-1).topk(self.per_token)
        if self.renormalize:
            weights /= weights.sum(dim=-1, keepdim=True)
        return self.experts(x, chosen, weights)
