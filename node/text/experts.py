"""Feed-forward blocks: one gated MLP, or a mixture of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from node.kernels.interface import Kernels, Matrix, Norm


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True, slots=True)
class Experts:
    router: Matrix
    experts: list[Mlp]
    per_token: int
    renormalize: bool  # the chosen experts' shares sum to one

    def add_to(self, hidden: Tensor, norm: Norm, kernels: Kernels) -> None:
        """hidden += mixture(norm(hidden)). Each expert runs once, on all the tokens that chose it."""
        tokens, width = hidden.shape
        normed, scores = torch.empty_like(hidden), hidden.new_empty(tokens, len(self.experts))
        kernels.normalize(hidden, norm, normed)
        kernels.linear(normed, self.router, scores)
        shares, chosen = scores.softmax(dim=-1).topk(self.per_token)
        if self.renormalize:
            shares /= shares.sum(dim=-1, keepdim=True)

        by_expert, order = chosen.flatten().sort(stable=True)
        used, counts = (x.tolist() for x in by_expert.unique_consecutive(return_counts=True))
        routed = normed[order // self.per_token]
        inner = hidden.new_empty(max(counts), self.experts[0].down.inputs)
        for expert, rows in zip(used, routed.split(counts), strict=True):
            kernels.linear(rows, self.experts[expert].gate_up, inner[: len(rows)])
            kernels.linear(inner[: len(rows)], self.experts[expert].down, rows)

        # Summed in each token's own order of choice, so that the result does not depend on the rest of the batch.
        outputs = routed[order.argsort()].view(tokens, self.per_token, width) * shares[..., None]
        for output in outputs.unbind(1):
            hidden += output
