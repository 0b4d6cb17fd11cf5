"""Stands in for a checkpoint's tensor while transformers loads a model, so that it is read only when it is packed.

transformers renames, stacks, joins, splits and transposes a checkpoint's tensors to fit its modules. A `Deferred` notes
those steps, and takes them when it is read. A quantized weight stays so through all of them; any other step
dequantizes it.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from node.weights.quantized import MIN_GROUP, Quantized, Weight, dense, join_rows, narrowed, stack
from node.weights.source import Stored

aten = torch.ops.aten
Reader = Callable[[range | None], Weight]  # gives these matrices of a stack, or else the whole tensor


class Deferred(Tensor):
    reader: Reader
    transposed_reader: Reader  # kept beside the other, so that transposing twice costs nothing

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, reader: Reader, transposed: Reader | None = None
    ) -> Self:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        self.reader, self.transposed_reader = reader, transposed or (lambda held: _transpose(reader(held)))
        return self

    def __repr__(self) -> str:  # type: ignore[override]  # torch's own would read the values
        return f"Deferred({list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: object, arguments: Any, options: Any = None) -> Any:
        if op in _STEPS and (result := _STEPS[op](*arguments, **options or {})) is not None:
            return result
        return _dequantizing(op, (arguments, options or {}))


def defer(stored: Stored, dtype: torch.dtype) -> Tensor:
    def whole(held: range | None) -> Weight:
        return stored.read_some(held) if held and stored.read_some else narrowed(stored.read(), held)

    if stored.transposed:
        return Deferred(stored.shape, dtype, lambda held: _transpose(whole(held)), whole)
    return Deferred(stored.shape, dtype, whole)


def read(tensor: Tensor, held: range | None = None) -> Weight:
    """Of a stack, only the matrices `held` are read. A tensor that is in memory already is given as it is."""
    if not isinstance(tensor, Deferred):
        return narrowed(tensor, held)
    weight = tensor.reader(held)
    return weight.to(tensor.dtype) if isinstance(weight, Tensor) else weight


def read_dense(tensor: Tensor, held: range | None = None) -> Tensor:
    return dense(read(tensor, held)).to(tensor.dtype)


def read_in_place(modules: Iterable[nn.Module], chosen: Callable[[Tensor], bool] = lambda _: True) -> None:
    """Reads those of the modules' own parameters and buffers that are still deferred. Tied ones stay tied."""
    done: dict[Tensor, Any] = {}
    for module in modules:
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if isinstance(tensor, Deferred) and chosen(tensor):
                    if tensor not in done:  # a copy, since a view would keep the file mapped
                        values = read_dense(tensor).clone(memory_format=torch.contiguous_format)
                        done[tensor] = nn.Parameter(values, False) if tensors is module._parameters else values
                    tensors[name] = done[tensor]


def _of_whole(read_whole: Callable[[], Weight]) -> Reader:
    return lambda held: narrowed(read_whole(), held)


def _transpose(weight: Weight) -> Weight:
    """It stays quantized if runs of rows share their scales, as with a scale for each square block."""
    if isinstance(weight, Quantized) and weight.offsets is None and weight.order is None:
        rows, inputs = weight.shape[-2:]
        for height in (rows, *(MIN_GROUP << shift for shift in (3, 2, 1, 0))):
            blocks = weight.scales[..., ::height, :]
            if torch.equal(blocks.repeat_interleave(height, -2)[..., :rows, :], weight.scales):
                scales = blocks.mT.repeat_interleave(weight.group, -2)[..., :inputs, :]
                return Quantized(weight.method, weight.codes.mT.contiguous(), height, scales)
    return dense(weight).mT


# Each step takes the arguments of its operation in torch, and gives None for a case that it does not cover.


def _same(x: Deferred, dtype: torch.dtype | None = None, **_: object) -> Deferred:
    return Deferred(x.shape, dtype or x.dtype, x.reader, x.transposed_reader)


def _transposed(x: Deferred, first: int = 0, second: int = 1) -> Deferred | None:
    if x.dim() < 2 or {first % x.dim(), second % x.dim()} != {x.dim() - 2, x.dim() - 1}:
        return None
    return Deferred((*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype, x.transposed_reader, x.reader)


def _permuted(x: Deferred, dims: list[int]) -> Deferred | None:
    return _transposed(x, -2, -1) if dims == [*range(x.dim() - 2), x.dim() - 1, x.dim() - 2] else None


def _stacked(parts: list[Tensor], dim: int = 0) -> Deferred | None:
    if dim or parts[0].dim() != 2 or len({part.shape for part in parts}) > 1:
        return None

    def reader(held: range | None) -> Weight:
        return stack([read(parts[index]) for index in held or range(len(parts))])

    return Deferred((len(parts), *parts[0].shape), parts[0].dtype, reader)


def _joined(parts: list[Tensor], dim: int = 0) -> Deferred | None:
    first, others = parts[0], {(*part.shape[:-2], part.shape[-1]) for part in parts}
    if dim % first.dim() != first.dim() - 2 or len(others) > 1:
        return None
    shape = (*first.shape[:-2], sum(part.shape[-2] for part in parts), first.shape[-1])
    return Deferred(shape, first.dtype, lambda held: join_rows([read(part, held) for part in parts]))


def _split(x: Deferred, sizes: int | list[int], dim: int = 0) -> list[Deferred] | None:
    if dim % x.dim() == x.dim() - 1:
        return None

    def piece(start: int, length: int) -> Weight:
        return read(x).narrow(dim, start, length)

    pieces, start = [], 0
    for shape in (each.shape for each in _shape_only(x).split(sizes, dim)):
        pieces.append(Deferred(shape, x.dtype, _of_whole(partial(piece, start, shape[dim]))))
        start += shape[dim]
    return pieces


_STEPS: dict[object, Callable[..., object]] = {
    **dict.fromkeys([aten.alias.default, aten.detach.default, aten.clone.default, aten._to_copy.default], _same),
    **dict.fromkeys([aten.transpose.int, aten.t.default], _transposed),
    **dict.fromkeys([aten.split.Tensor, aten.split_with_sizes.default], _split),
    aten.permute.default: _permuted,
    aten.stack.default: _stacked,
    aten.cat.default: _joined,
}


def _shape_only(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _dequantizing(op: Any, call: tuple[Any, Any]) -> Any:
    """Any other operation. It waits too, if it makes one new tensor out of deferred ones alone."""

    def run(convert: Callable[[Tensor], Tensor]) -> Any:
        arguments, options = tree_map_only(Deferred, convert, call)
        return op(*arguments, **options)

    def values(x: Tensor) -> Tensor:
        return read_dense(x).contiguous()

    gives_a_tensor = [str(each.type) for each in op._schema.returns] == ["Tensor"] and not op._schema.is_mutable
    if not gives_a_tensor or not all(isinstance(x, Deferred) for x in tree_leaves(call) if isinstance(x, Tensor)):
        return run(values)
    result = run(_shape_only)
    return Deferred(result.shape, result.dtype, _of_whole(partial(run, values)))
