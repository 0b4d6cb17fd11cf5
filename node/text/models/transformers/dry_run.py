"""Runs a model from its config alone, to learn what each layer keeps, or why it can't be served.

The model is built without its weights, and Baton's layers are replaced by cheap functions of one token. If a token's
result still depends on its neighbours, the model mixes tokens in a way that Baton has not caught.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from node.cache.layout import KvShape, Need
from node.cache.state_cache import StateShape
from node.kernels.batch import token_ids
from node.kernels.grouped import GroupedKernels
from node.kernels.interface import Convolution, Matrix, Norm, Recurrence
from node.linear.packer import Packer
from node.text.layers import recurrent
from node.text.layers.part import Part
from node.text.models.transformers.definition import Definition, Unsupported
from node.text.models.transformers.hooks import Pass, install_hooks
from node.text.models.transformers.swap import Swap
from node.weights.quantized import Weight

TOKENS = 5


@dataclass
class Plan:
    needs: list[Need] = field(default_factory=list)
    calls: list[int] = field(default_factory=list)  # the index in `needs` of each call that a `Pass` gets, in order
    mask: Tensor | None = None  # a model that is given a mask of four dimensions spends no time on building its own


def dry_run(definition: Definition, part: Part) -> Plan:
    """For one worker. Raises StartupError."""
    try:
        return _dry_run(definition, _LonePart(part.sharding, part.worker))
    except Unsupported as why:
        raise definition.refusal(why) from None
    except Exception as error:  # a family's own code may raise anything
        split = f" under {part.sharding}" if part.sharding.workers > 1 else ""
        raise definition.refusal(f"its layers fail on Baton's{split}, with {error!r}") from error


@torch.no_grad()
def _dry_run(definition: Definition, part: Part) -> Plan:
    sharding = part.sharding
    if sharding.pp > 1:
        raise Unsupported("--pp works only with Baton's own decoder; use --tp")
    model = definition.build_empty()
    trunk = model.base_model.get_decoder()
    if not trunk._can_set_attn_implementation():
        raise Unsupported("its attention is its own, and does not go through transformers' AttentionInterface")
    _fill(trunk, lambda tensor: tensor.dim() < 2)  # the swap tries out norms, and only slices matrices
    swap = Swap(Packer(_DryKernels(torch.device("cpu"), torch.float32)), part)
    swap.apply(trunk, None)
    if sharding.ep > 1 and (not swap.experts or swap.experts % sharding.ep):
        raise Unsupported(f"--ep {sharding.ep} doesn't divide its {swap.experts} experts")
    _fill(trunk, lambda tensor: tensor.is_meta)
    install_hooks(trunk)

    tokens, positions = torch.arange(3, 3 + TOKENS), torch.arange(TOKENS)
    first = _DryPass()
    forwards = first.run(trunk, tokens, positions, None)[0][0]
    second = _DryPass(first.plan)
    backwards = second.run(trunk, tokens.flip(0), positions.flip(0), first.plan.mask)[0][0].flip(0)
    if not first.plan.needs or (forwards - backwards).norm() > 1e-4 * forwards.norm() or forwards.isnan().any():
        raise Unsupported(
            "it has a layer that mixes tokens in a way of its own, or it ignores the positions it is given"
        )
    return first.plan


def _fill(trunk: Any, chosen: Callable[[Tensor], bool]) -> None:
    """Gives tensors values that vary along every axis. All axes share their memory, so a huge tensor costs nothing."""
    random = torch.Generator().manual_seed(0)
    for module in trunk.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and chosen(tensor):
                    values = torch.rand(sum(tensor.shape) + 1, generator=random) / 2 + 0.25
                    values = values if tensor.is_floating_point() else values.to(tensor.dtype)
                    values = values.as_strided(tensor.shape, [1] * tensor.dim())
                    tensors[name] = torch.nn.Parameter(values, False) if tensors is module._parameters else values


def _scramble(width: int, *inputs: Tensor) -> Tensor:
    """[tokens, width], each row from the same row of the inputs."""
    columns = torch.arange(width)
    rows = (x.flatten(1) for x in inputs)
    return torch.stack([x[:, columns % x.shape[1]].tanh() for x in rows]).mean(0) + columns.sin() / 2


class _DryPass(Pass):
    def __init__(self, earlier: Plan | None = None) -> None:
        self.plan, self._earlier = Plan(), earlier
        self._windows: list[tuple[Tensor, int]] = []  # the mask that a layer gets is the one sign that all models give
        self._stored: list[tuple[Tensor, Tensor, int]] = []  # a layer may attend over an earlier one's keys and values

    def make_mask(self, window: int | None, sees: Callable[..., Tensor]) -> Tensor:
        mask, at = torch.zeros(1, 1, 1, 1), window or 1
        pairs = {(at, at + 1): False, (at, at): True, (at, 1): True, (at, 0): not window}  # (query, key)
        if not self._earlier and any(sees(*torch.tensor([0, 0, *pair])) != seen for pair, seen in pairs.items()):
            return mask  # unlisted, so that a layer that uses it is refused
        self._windows.append((mask, window or 0))
        self.plan.mask = mask
        return mask

    def attend(self, query: Tensor, key: Tensor, value: Tensor, latent: int, options: dict[str, Any]) -> Tensor:
        given = None if options["mask"] is None else options["mask"].data_ptr()
        window = next((window for mask, window in self._windows if mask.data_ptr() == given), None)
        if window is None and not self._earlier:
            raise Unsupported("its attention mask is neither causal nor a sliding window")
        if len(key) != len(query) or (value.shape != key.shape and not latent):
            raise Unsupported(f"its attention has keys of {list(key.shape)} and values of {list(value.shape)}")
        need = KvShape(key.shape[1], key.shape[2], window or 0, latent)
        shared = [
            i for k, v, i in self._stored if k.is_set_to(key) and v.is_set_to(value) and self.plan.needs[i] == need
        ]
        self._stored.append((key, value, self._note(need, *shared[:1])))
        heads, width = query.shape[1], value.shape[2]
        return _scramble(heads * width, query, key, value).view(-1, heads, width)

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        self._note(recurrent.convolution_state(convolution))
        return _scramble(x.shape[1], x)

    def recur(self, inputs: Recurrence, shape: StateShape) -> Tensor:
        self._note(shape)
        return _scramble(inputs.value.shape[1], inputs.query, inputs.key, inputs.value, inputs.log_decay)

    def _note(self, need: Need, index: int | None = None) -> int:
        if index is None:
            index = len(self.plan.needs)
            self.plan.needs.append(need)
        self.plan.calls.append(index)
        return index


class _DryKernels(GroupedKernels):
    name = "dry"

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        rows, inputs = weight.shape[-2:]
        return Matrix(torch.empty(0), None, inputs, rows // 2 if gated else rows, gated)

    def embed(self, matrix: Matrix, tokens: Sequence[int], out: Tensor) -> None:
        out.copy_((token_ids(tokens, out.device)[:, None] * torch.arange(1, 1 + matrix.inputs)).sin())

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        out.copy_(torch.nn.functional.rms_norm(x, norm.weight.shape))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, *, norm: Norm | None = None, add: bool = False) -> None:
        if x.shape[1] != matrix.inputs:
            raise ValueError(f"a matrix of {matrix.inputs} inputs got {x.shape[1]}")
        out.copy_(_scramble(matrix.outputs, x))

    def grouped_linear(self, x: Tensor, stack: Matrix, groups: Tensor, out: Tensor) -> None:
        self.linear(x.repeat_interleave(groups.shape[1], dim=0), stack, out)

    def _left_to_the_pass(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError

    attend_into = convolve = recur = _left_to_the_pass


class _LonePart(Part):
    """A worker that has no others to meet."""

    def sum(self, x: Tensor) -> None:
        pass

    def gather(self, x: Tensor, width: int) -> Tensor:
        return _scramble(width, x)
