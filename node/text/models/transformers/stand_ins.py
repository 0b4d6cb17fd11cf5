"""Cheap functions of one token, which stand in for weights, kernels and other workers when a model has none."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from node.cache.layout import KvShape, Need
from node.cache.state_cache import StateShape
from node.kernels.batch import token_ids
from node.kernels.grouped import GroupedKernels
from node.kernels.interface import Convolution, Matrix, Norm, Recurrence
from node.text.layers import recurrent
from node.text.layers.part import Part
from node.text.models.transformers.definition import Unsupported
from node.text.models.transformers.hooks import Pass
from node.weights.quantized import Weight

TOKENS = 5  # in a dry run


def fill(trunk: Any, chosen: Callable[[Tensor], bool]) -> None:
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


class DryPass(Pass):
    """Notes what each call would keep in the cache."""

    def __init__(self, *, checks_masks: bool = True) -> None:
        self.needs: list[Need] = []
        self.calls: list[int] = []  # the index in `needs` of each call, in order
        self.heads: list[int] = []  # of each call's queries, or 0 if it is not attention
        self.mask: Tensor | None = None  # a model that is given this spends no time on building its own
        self._checks_masks = checks_masks
        self._windows: list[tuple[Tensor, int]] = []  # the mask that a layer gets is the one sign that all models give
        self._stored: list[tuple[Tensor, Tensor, int]] = []  # a layer may attend over an earlier one's keys and values

    def make_mask(self, window: int | None, sees: Callable[..., Tensor]) -> Tensor:
        mask, at = torch.zeros(1, 1, 1, 1), window or 1
        pairs = {(at, at + 1): False, (at, at): True, (at, 1): True, (at, 0): not window}  # (query, key)
        if self._checks_masks and any(sees(*torch.tensor([0, 0, *pair])) != seen for pair, seen in pairs.items()):
            return mask  # unlisted, so that a layer that uses it is refused
        self._windows.append((mask, window or 0))
        self.mask = mask
        return mask

    def attend(self, query: Tensor, key: Tensor, value: Tensor, latent: int, options: dict[str, Any]) -> Tensor:
        given = None if options["mask"] is None else options["mask"].data_ptr()
        window = next((window for mask, window in self._windows if mask.data_ptr() == given), None)
        if window is None and self._checks_masks:
            raise Unsupported("its attention mask is neither causal nor a sliding window")
        if len(key) != len(query) or (value.shape != key.shape and not latent):
            raise Unsupported(f"its attention has keys of {list(key.shape)} and values of {list(value.shape)}")
        need = KvShape(key.shape[1], key.shape[2], window or 0, latent)
        shared = [i for k, v, i in self._stored if k.is_set_to(key) and v.is_set_to(value) and self.needs[i] == need]
        self._stored.append((key, value, self._note(need, query.shape[1], *shared[:1])))
        heads, width = query.shape[1], value.shape[2]
        return _scramble(heads * width, query, key, value).view(-1, heads, width)

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        self._note(recurrent.convolution_state(convolution))
        return _scramble(x.shape[1], x)

    def recur(self, inputs: Recurrence, shape: StateShape) -> Tensor:
        self._note(shape)
        return _scramble(inputs.value.shape[1], inputs.query, inputs.key, inputs.value, inputs.log_decay)

    def _note(self, need: Need, heads: int = 0, index: int | None = None) -> int:
        if index is None:
            index = len(self.needs)
            self.needs.append(need)
        self.calls.append(index)
        self.heads.append(heads)
        return index


class DryKernels(GroupedKernels):
    name = "dry"

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._multiply: Callable[[Tensor, Matrix], Tensor] | None = None

    @contextmanager
    def multiplying_with(self, multiply: Callable[[Tensor, Matrix], Tensor]) -> Iterator[None]:
        self._multiply = multiply
        try:
            yield
        finally:
            self._multiply = None

    def product(self, x: Tensor, matrix: Matrix) -> Tensor:
        return (self._multiply or super().product)(x, matrix)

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


class LonePart(Part):
    """A worker that has no others to meet."""

    def sum(self, x: Tensor) -> None:
        pass

    def gather(self, x: Tensor, width: int) -> Tensor:
        return _scramble(width, x)
