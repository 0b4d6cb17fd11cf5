"""The reference back end. It has the operations that keep no state; the others have files beside it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from node.cache.kv_cache import KvCache
from node.cache.state_cache import StateCache
from node.kernels import shapes
from node.kernels.batch import Batch, token_ids
from node.kernels.device import upload
from node.kernels.grouped import GroupedKernels
from node.kernels.interface import Convolution, Matrix, Norm, Recurrence, Rotary
from node.kernels.lora import LoraRows, LoraStack, token_slots
from node.kernels.reference import recurrent
from node.kernels.reference.attention import PagedAttention
from node.kernels.stripe import Partial
from node.weights.quantized import Weight, dense


class ReferenceKernels(GroupedKernels):
    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype, reason: str | None = None) -> None:
        super().__init__(device, dtype)
        self.reason = reason

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Dequantizes, since torch would otherwise have to in every step."""
        shapes.check_pack(weight, bias, gated)
        rows, inputs = weight.shape[-2:]
        # A stack's matrices lie end to end, so a stack of one is a plain matrix.
        data = dense(weight).to(self.device, self.dtype).flatten(0, -2).contiguous()
        bias = None if bias is None else bias.to(self.device, self.dtype).flatten().contiguous()
        return Matrix(data, bias, inputs, rows // 2 if gated else rows, gated, weight.shape[:-2].numel())

    def embed(self, matrix: Matrix, tokens: Sequence[int], out: Tensor) -> None:
        out.copy_(matrix.data[token_ids(tokens, self.device)])

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        out.copy_(_normed(x, norm))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, *, norm: Norm | None = None, add: bool = False) -> None:
        shapes.check_single(matrix)
        x = _normed(x, norm).to(self.dtype)
        y = functional.linear(x, matrix.data, matrix.bias)
        if matrix.lora and (rows := self._rows_to_adapt(matrix, len(x))) and rows.adapted:
            y = y + _updates(x, matrix.lora, rows)
        if matrix.gated:
            gate, up = y.float().chunk(2, dim=-1)
            y = functional.silu(gate) * up
        if add:
            out.add_(y)
        else:
            out.copy_(y)

    def grouped_linear(self, x: Tensor, stack: Matrix, groups: Tensor, out: Tensor) -> None:
        shapes.check_grouped(x, stack, groups, out)
        out.zero_()
        weights = stack.data.unflatten(0, (stack.count, -1))
        for group in groups.unique().tolist():
            if 0 <= group < stack.count:
                rows = (groups.flatten() == group).nonzero()[:, 0]
                bias = None if stack.bias is None else stack.bias.view(stack.count, -1)[group]
                y = out.new_empty(len(rows), stack.outputs)
                matrix = Matrix(weights[group], bias, stack.inputs, stack.outputs, stack.gated)
                self.linear(x[rows // groups.shape[1]], matrix, y)
                out[rows] = y

    def convolve(self, x: Tensor, convolution: Convolution, out: Tensor, batch: Batch, cache: StateCache) -> None:
        shapes.check_convolve(x, convolution, out, len(batch), cache.shape)
        recurrent.convolve(x, convolution, out, batch, cache)

    def recur(self, inputs: Recurrence, out: Tensor, batch: Batch, cache: StateCache) -> None:
        shapes.check_recur(inputs, out, len(batch), cache.shape)
        recurrent.recur(inputs, out, batch, cache)

    def attend_into(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        batch: Batch,
        cache: KvCache,
        layer: int,
        scale: float,
        window: int | None = None,
        rotary: Rotary | None = None,
        *,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        ahead: int = 0,
        partial: Partial | None = None,
    ) -> None:
        shapes.check_attend(self, query, key, value, out, len(batch), cache, layer, scale, window, softcap, sinks)
        shapes.check_partial(partial, query, cache, sinks)
        paged, shape = batch.derived(PagedAttention, cache), cache.shape
        query, key = (x.unflatten(1, (-1, shape.head_dim)) for x in (query, key))
        value, out = (x.unflatten(1, (-1, shape.value_dim)) for x in (value, out))
        if rotary:
            cos_sin = rotary.cos_sin[paged.positions]
            query = _rotated(_normed(query, rotary.query_norm), cos_sin)
            key = _rotated(_normed(key, rotary.key_norm), cos_sin)
        paged.write(layer, key, value)
        paged.attend(layer, query, out, scale, window, ahead, softcap, sinks, self.dtype, partial)


def _updates(x: Tensor, stack: LoraStack, rows: LoraRows) -> Tensor:
    """Float32 [tokens, the outputs of all the stack's layers]."""
    starts, slots = stack.shape.starts, rows.batch.derived(token_slots, rows.tokens)
    out = x.new_zeros(len(x), starts[-1], dtype=torch.float32)
    for slot in {*slots.tolist()} - {-1}:
        own = upload(np.flatnonzero(slots == slot), x.device)
        for layer, rank in enumerate(stack.ranks[slot].tolist()):
            columns = slice(starts[layer], starts[layer + 1])
            low = x[own].float() @ stack.a[slot, layer, :rank].float().T * stack.scales[slot, layer]
            out[own, columns] = low @ stack.b[slot, :rank, columns].float()
    return out


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    return functional.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps) if norm else x


def _rotated(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
