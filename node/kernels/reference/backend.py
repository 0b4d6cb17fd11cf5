"""Every operation in plain torch, for any device. Tests hold the other back ends to these."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from node.cache.kv_cache import KvCache
from node.kernels.batch import Batch
from node.kernels.interface import Kernels, Matrix, Norm, Rotary
from node.kernels.reference.attention import PagedAttention


class ReferenceKernels(Kernels):
    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype, reason: str | None = None) -> None:
        super().__init__(device, dtype)
        self.reason = reason
        self._attention: PagedAttention | None = None

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        rows, inputs = weight.shape
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return Matrix(weight.to(self.device, self.dtype), bias, inputs, rows // 2 if gated else rows, gated)

    def embed(self, matrix: Matrix, tokens: Sequence[int], out: Tensor) -> None:
        out.copy_(matrix.data[torch.tensor(tokens, device=self.device)])

    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        out.copy_(_normed(x, norm))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, *, norm: Norm | None = None, add: bool = False) -> None:
        y = functional.linear(_normed(x, norm).to(self.dtype), matrix.data, matrix.bias)
        if matrix.gated:
            gate, up = y.float().chunk(2, dim=-1)
            y = functional.silu(gate) * up
        if add:
            out.add_(y)
        else:
            out.copy_(y)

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
    ) -> None:
        if self._attention is None or self._attention.batch is not batch or self._attention.cache is not cache:
            self._attention = PagedAttention(batch, cache)
        query, key, value, out = (x.unflatten(1, (-1, cache.shape.head_dim)) for x in (query, key, value, out))
        if rotary:
            cos_sin = rotary.cos_sin[self._attention.positions]
            query = _rotated(_normed(query, rotary.query_norm), cos_sin)
            key = _rotated(_normed(key, rotary.key_norm), cos_sin)
        self._attention.write(layer, key, value)
        self._attention.attend(layer, query, out, scale, window)


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps) if norm else x


def _rotated(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
