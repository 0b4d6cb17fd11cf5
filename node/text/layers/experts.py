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
    experts: dict[int, Mlp]  # those that this worker holds, by number
    per_token: int
    renormalize: bool  # the chosen experts' routing weights sum to one

    def outputs(self, hidden: Tensor, norm: Norm, kernels: Kernels) -> Tensor:
        """[tokens, per_token, width], which sum to mixture(norm(hidden)). Another worker's expert gives zeros.

        Each expert runs once, on all the tokens that chose it.
        """
        tokens, width = hidden.shape
        normed, scores = torch.empty_like(hidden), hidden.new_empty(tokens, self.router.outputs)
        kernels.normalize(hidden, norm, normed)
        kernels.linear(normed, self.router, scores)
        weights, chosen = scores.softmax(dim=-1).topk(self.per_token)
        if self.renormalize:
            weights /= weights.sum(dim=-1, keepdim=True)

        by_expert, order = chosen.flatten().sort(stable=True)
        used, counts = (x.tolist() for x in by_expert.unique_consecutive(return_counts=True))
        routed = normed[order // self.per_token]
        inner = hidden.new_empty(max(counts), next(iter(self.experts.values())).down.inputs)
        for number, rows in zip(used, routed.split(counts), strict=True):
            if expert := self.experts.get(number):
                kernels.linear(rows, expert.gate_up, inner[: len(rows)])
                kernels.linear(inner[: len(rows)], expert.down, rows)
            else:
                rows.zero_()
        outputs: Tensor = routed[order.argsort()].view(tokens, self.per_token, width) * weights[..., None]
        return outputs
