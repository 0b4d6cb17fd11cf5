"""What a model may ask of a back end.

Activations are float32 [tokens, width] with contiguous rows, on every back end. Operations write into tensors that
the caller owns, so that a back end can record a step once and replay it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from node.cache.kv_cache import KvCache
from node.kernels.batch import Batch


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear layer, in the layout of the back end that packed it."""

    data: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool  # it holds a gate and an up projection, and gives silu(gate) * up

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.bias is None else self.bias.nbytes)


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm."""

    weight: Tensor  # float32
    eps: float


@dataclass(frozen=True, slots=True)
class Rotary:
    """What happens to each head of queries and keys before attention: a norm, if any, then the rotation."""

    cos_sin: Tensor  # float32 [position, head_dim]: cosines, then sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class Kernels(ABC):
    name: str
    reason: str | None = None  # why this back end runs instead of a faster one
    recordable = False  # a CUDA graph can hold its operations on a `StaticBatch`
    invalidations = 0  # counts the calls of `invalidate_recordings`, so that CUDA graphs can tell when they are stale

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # the least precision that weights and products may have

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})" if self.reason else self.name

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Take in a CPU weight [outputs, inputs]. A gated one has the gate's rows, then the up projection's."""

    @abstractmethod
    def embed(self, matrix: Matrix, tokens: Sequence[int], out: Tensor) -> None:
        """Look up rows of the weight, so that tied embeddings need no second copy."""

    @abstractmethod
    def normalize(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        """out = norm(x)"""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, *, norm: Norm | None = None, add: bool = False) -> None:
        """out = matrix(norm(x)), or with `add`, out += matrix(norm(x))."""

    @abstractmethod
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
        """Write the batch's keys and values to their pages, then attend causally over the pages.

        Tensors are [tokens, heads * head_dim]. With a window, a token sees that many tokens, itself included.
        """

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch: Batch,
        cache: KvCache,
        layer: int,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        """`attend_into` for models that place their own positions: [tokens, heads, head_dim], any dtype or strides."""
        q, k, v = (x.float().flatten(1).contiguous() for x in (query, key, value))
        out = torch.empty_like(q)
        self.attend_into(q, k, v, out, batch, cache, layer, scale, window)
        return out.view(query.shape).to(query.dtype)

    def replay(self, key: Hashable, batch: Batch, cache: KvCache, operations: Callable[[], None]) -> None:
        """Have the effect of `operations()`, maybe without calling it.

        For one key, `operations` must always make the same calls of `linear`, `normalize` and `attend_into` on the
        same memory, apart from the batch and the cache, and do nothing else.
        """
        operations()

    def invalidate_recordings(self) -> None:
        """Drop what `replay` has recorded, because the model has reallocated a buffer."""
        self.invalidations += 1
