"""Finds out how to split a module among workers, from what its results depend on.

The module runs on stand-ins for its linear layers, attention, convolutions and recurrences. Each stand-in gives new
values, so gradients show which of them a later one reads. A worker starts from its own heads of the last layer's input,
and works back to the rows of each projection that it needs. It may leave the others zero.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from node.cache.state_cache import StateShape
from node.kernels.interface import Convolution, Matrix, Recurrence
from node.text.layers.attention import Latent
from node.text.layers.part import Part
from node.text.layers.shares import Channels, Heads
from node.text.models.transformers.hooks import Pass
from node.text.models.transformers.split_pass import own_recurrence
from node.text.models.transformers.stand_ins import DryKernels

Share = Heads | Channels


class Invocation(NamedTuple):
    arguments: tuple[Any, ...]
    options: dict[str, Any]


@dataclass(eq=False)
class Node:
    """One call of a stand-in."""

    reads: Callable[[Any], list[Tensor]]  # given a `Share` of its result, what that depends on
    result: Tensor  # [tokens, channels]
    matrix: Matrix | None = None  # of a linear layer
    path: str | None = None  # of a linear layer that may be split
    heads: tuple[int, int] | None = None  # of attention or a recurrence: its heads, and those of its keys

    def share_of(self, part: Part) -> Share:
        """The worker's even share of its heads or channels. `Trace.demand` may find that it needs another."""
        if self.heads:
            own, keys = part.heads(*self.heads)
            return Heads(own, self.heads[0], keys, self.heads[1])
        width = self.matrix.inputs if self.matrix else self.result.shape[1]
        return Channels(part.channels(width), width)


@dataclass
class Demand:
    """What one worker must compute of a module."""

    columns: range  # of its last linear layer
    rows: dict[str, set[int]] = field(default_factory=dict)  # of the others, by path
    shares: list[Share] = field(default_factory=list)  # of each call that mixes tokens


class Trace(Pass):
    def __init__(
        self, module: nn.Module, invocation: Invocation, kernels: DryKernels, paths: Mapping[int, str],
        kept: Sequence[Tensor] = (),
    ) -> None:  # fmt: skip
        """`paths` names the linear layers, by the ids of their matrices' data. Results are NaN where not `kept`."""
        self._given, self._paths, self._kept = (module, invocation, kernels, paths), paths, kept
        self._random = torch.Generator().manual_seed(0)
        self.nodes: list[Node] = []
        with torch.enable_grad(), self.entered(), kernels.multiplying_with(self._multiply):
            results = module(*invocation.arguments, **invocation.options)
        self._results = [x for x in tree_leaves(results) if isinstance(x, Tensor)]
        self.mixers = [node for node in self.nodes if not node.matrix]
        after = self.nodes[self.nodes.index(self.mixers[-1]) + 1 :] if self.mixers else self.nodes
        self.last = next((node for node in reversed(after) if node.path), None)  # it takes each worker's partial sum

    @torch.enable_grad()
    def demand(self, part: Part) -> Demand | None:
        """None if the worker can't do without the heads of the others."""
        if not (last := self.last) or not last.matrix or sum(node.path == last.path for node in self.nodes) > 1:
            return None
        own, inputs = (self.mixers or [last])[-1].share_of(part), last.matrix.inputs
        ends = (own.own[0], own.own[-1] + 1) if own.own else (0, 0)
        demand = Demand(range(*(end * inputs // own.total for end in ends)))
        needed = {node: torch.zeros(node.result.shape[1], dtype=torch.bool) for node in self.nodes}
        shares: dict[Node, Share] = {}
        self._note(self._results, needed)
        for node in reversed(self.nodes):
            channels = Channels(needed[node].nonzero()[:, 0].tolist(), len(needed[node]))
            if node is last:
                share: Share = Channels(demand.columns, inputs)
            elif node.matrix:
                share = Channels(range(node.matrix.inputs if channels else 0), node.matrix.inputs)
                demand.rows.setdefault(node.path or "", set()).update(channels.own)
            elif node.heads or node is self.mixers[-1]:
                share = node.share_of(part)
                if share.take(needed[node], 0).sum() < len(channels):
                    return None
            else:
                share = channels
            shares[node] = share
            self._note(node.reads(share), needed)
        demand.shares = [shares[node] for node in self.mixers]
        return demand if self._holds_without_the_rest(shares, needed) else None

    def _note(self, wanted: list[Tensor], needed: dict[Node, Tensor]) -> None:
        if not (sums := [(x * self._values(*x.shape)).sum() for x in wanted if x.requires_grad and x.numel()]):
            return
        gradients = torch.autograd.grad(sums, [node.result for node in needed], retain_graph=True, allow_unused=True)
        for mask, gradient in zip(needed.values(), gradients, strict=True):
            if gradient is not None:
                mask |= (gradient != 0).any(0)

    def _holds_without_the_rest(self, shares: dict[Node, Share], needed: dict[Node, Tensor]) -> bool:
        """A gradient misses what a ReLU or a comparison hides. NaN in place of the rest gets through those too."""
        masked = Trace(*self._given, list(needed.values()))
        pairs = list(zip(self._results, masked._results, strict=True))
        for node, twin in zip(self.nodes, masked.nodes, strict=True):
            pairs += zip(node.reads(shares[node]), twin.reads(shares[node]), strict=True)
        return all(torch.allclose(whole, own) for whole, own in pairs)

    def _values(self, *shape: int) -> Tensor:
        """Positive, so that no ReLU hides them."""
        return torch.rand(shape, generator=self._random) / 2 + 0.25

    def _add(self, reads: Callable[[Any], list[Tensor]], tokens: int, width: int, **kind: Any) -> Tensor:
        result = self._values(tokens, width).requires_grad_()
        self.nodes.append(Node(reads, result, **kind))
        return result.where(self._kept[len(self.nodes) - 1], torch.nan) if self._kept else result.clone()

    def _multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        tokens, path = x.shape[:-1], self._paths.get(id(matrix.data))
        result = self._add(lambda own: [own.take(x)], tokens.numel(), matrix.outputs, matrix=matrix, path=path)
        return result.view(*tokens, -1)

    def attend_heads(
        self, query: Tensor, key: Tensor, value: Tensor, latent: Latent | None, options: dict[str, Any]
    ) -> Tensor:
        def reads(own: Heads) -> list[Tensor]:
            return [own.take(query), own.take_keys(key), own.take_keys(value)]

        (tokens, heads, _), width = query.shape, latent.values.outputs if latent else value.shape[2]
        return self._add(reads, tokens, heads * width, heads=(heads, key.shape[1])).view(tokens, heads, width)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, latent: int, options: dict[str, Any]) -> Tensor:
        return self.attend_heads(query, key, value, None, options)

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        return self._add(lambda own: [own.take(x)], *x.shape)

    def recur(self, inputs: Recurrence, shape: StateShape) -> Tensor:
        def reads(heads: Heads) -> list[Tensor]:
            own = own_recurrence(inputs, heads)
            return [x for x in (own.query, own.key, own.value, own.log_decay, own.beta) if x is not None]

        return self._add(reads, *inputs.value.shape, heads=(shape.heads, inputs.key.shape[1] // shape.rows))
