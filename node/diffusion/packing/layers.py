"""What takes the place of torch's layers. All rows of a model call have the same adapter, or none."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from node.kernels.batch import Batch
from node.kernels.interface import Kernels, Matrix, as_rows
from node.kernels.lora import LoraStack

_TOKENS_PER_CALL = 2**14  # a video has far more, and the kernels' scratch memory grows with them


class Shared:
    """Context parallelism copies a model's modules, and the copy must see the same weights and slots."""

    def __deepcopy__(self, _: object) -> Self:
        return self


class ActiveLora(Shared):
    slot: int | None = None  # of the adapter that the next model call gets


class Product(Shared):
    """A packed matrix's product, with the active adapter's update."""

    def __init__(self, kernels: Kernels, matrix: Matrix, active: ActiveLora) -> None:
        self.matrix, self._base = matrix, replace(matrix, lora=None)
        self._kernels, self._active = kernels, active

    def __call__(self, x: Tensor) -> Tensor:
        kernels, slot, rows = self._kernels, self._active.slot, as_rows(x, self.matrix.inputs)
        out = rows.new_empty(len(rows), self.matrix.outputs, dtype=kernels.activation_dtype)
        for first in range(0, len(rows), _TOKENS_PER_CALL):
            own = slice(first, first + _TOKENS_PER_CALL)
            if slot is not None:
                kernels.use_loras(_one_row(len(rows[own]), slot))
            kernels.linear(rows[own].to(out.dtype), self._base if slot is None else self.matrix, out[own])
        return out.to(x.dtype).view(*x.shape[:-1], self.matrix.outputs)


@lru_cache(maxsize=32)
def _one_row(tokens: int, slot: int) -> Batch:
    batch = Batch([([0] * tokens, 0)])
    batch.loras = [slot]
    return batch


_PRODUCTS = WeakValueDictionary[int, Product]()


# torch.compile can't trace the kernels, so to it they are one opaque operation. The product's key is a tensor, since a
# number would be compiled in as a constant, and each block would then need code of its own.
@torch.library.custom_op("baton::packed_linear", mutates_args=())
def _packed_linear(x: Tensor, key: Tensor, outputs: int) -> Tensor:
    return _PRODUCTS[int(key)](x)


@_packed_linear.register_fake
def _(x: Tensor, key: Tensor, outputs: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


class PackedLinear(nn.Module):
    def __init__(self, product: Product, dtype: torch.dtype) -> None:
        super().__init__()
        self.in_features, self.out_features = product.matrix.inputs, product.matrix.outputs
        self.nbytes = product.matrix.nbytes
        self.weight = nn.Parameter(torch.empty(0, dtype=dtype), False)  # models read its type and its device
        self._product = _PRODUCTS[id(product)] = product
        self._key = torch.tensor(id(product))  # it is no buffer, so it stays on the CPU

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = _packed_linear(x, self._key, self.out_features)
        return out


class AdaptedForward(Shared):
    """Wraps the `forward` of a layer that stays torch's, and adds the active adapter's update.

    A convolution's A is a convolution of the same geometry, and its B mixes the channels at each pixel.
    """

    def __init__(self, forward: Callable[[Tensor], Tensor], like: Any, stack: LoraStack, active: ActiveLora) -> None:
        """`like` is the layer as its model defines it, and needs no weights."""
        self._forward, self._like, self._stack, self._active = forward, like, stack, active
        stack.ranks, stack.scales = stack.ranks.cpu(), stack.scales.cpu()  # reading them must not wait for a GPU

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, x: Tensor) -> Tensor:
        out, stack, slot = self._forward(x), self._stack, self._active.slot
        if slot is None or not (rank := int(stack.ranks[slot])):
            return out
        a, b = stack.a[slot, 0, :rank].to(x.dtype), stack.b[slot, :rank].to(x.dtype)
        if isinstance(self._like, nn.Linear):
            update = functional.linear(x, a) @ b
        else:
            low = self._like._conv_forward(x, a.view(rank, *self._like.weight.shape[1:]), None)
            update = (low.movedim(1, -1) @ b).movedim(-1, 1)
        return out.add_(update, alpha=float(stack.scales[slot]))
