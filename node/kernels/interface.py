"""What a model may ask of a back end.

Activations are [tokens, width] with contiguous rows, and have the back end's type: float32 on a CPU, and the model's
own on a GPU. Most operations write into tensors that the caller owns, so that a back end can record a step once and
replay it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from node.cache.kv_cache import KvCache, PageOrder
from node.cache.state_cache import StateCache
from node.kernels.batch import Batch
from node.kernels.lora import LoraRows, LoraShape, LoraStack
from node.kernels.stripe import Partial
from node.weights.quantized import Scheme, Weight


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Matrix:
    """A linear layer, or a stack of them, in the layout of the back end that packed it."""

    data: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool  # it holds a gate and an up projection, and gives silu(gate) * up
    count: int = 1  # in a stack
    scheme: Scheme | None = None  # if it is quantized; then `data` is bytes
    scales: Tensor | None = None  # those that are not in `data`
    offsets: Tensor | None = None
    order: Tensor | None = None  # as a `Quantized` has it
    lora: LoraStack | None = field(default=None, kw_only=True)  # `linear` adds these updates, before any gate

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.data, self.bias, self.scales, self.offsets, self.order) if x is not None)


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Norm:
    """An RMS norm."""

    weight: Tensor  # float32
    eps: float


@dataclass(frozen=True, slots=True)
class CenteredNorm:
    """A layer norm. Its tensors have the type of the activations."""

    weight: Tensor
    bias: Tensor | None
    eps: float


@dataclass(frozen=True, slots=True)
class Rotary:
    """What happens to each head of queries and keys before attention: a norm, if any, then the rotation."""

    cos_sin: Tensor  # float32 [position, head_dim]: cosines, then sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True, slots=True)
class ExpertStacks:
    """MLPs of one shape."""

    up: Matrix
    down: Matrix
    activation: Callable[[Tensor], Tensor] | None = None  # unless `up` is gated, and so has it built in
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None  # of each output, given its expert's number
    first: int = 0  # the number of the first expert in the stacks


@dataclass(frozen=True, slots=True)
class Convolution:
    """A short causal convolution, of each channel by itself."""

    weight: Tensor  # [taps, channels]; the last tap is the current token's
    bias: Tensor | None
    silu: bool  # applied to the result


@dataclass(frozen=True, slots=True)
class Recurrence:
    """The inputs of a linear recurrence, which covers Mamba, Mamba-2 and the gated delta rule. For each token and head:

        state *= exp(log_decay)
        state += key^T (value, or with the delta rule, beta * (value - key state))
        out = query state

    Each tensor has a row for every token. Neighbouring heads may share a head of queries and keys.
    """

    query: Tensor  # [key heads * rows]
    key: Tensor
    value: Tensor  # [heads * columns]
    log_decay: Tensor  # [heads] or [heads * rows]. With `rates`, it is [heads * columns], and is multiplied by them.
    beta: Tensor | None = None  # [heads]
    rates: Tensor | None = None  # [heads, rows, columns], the same for every token
    normalize: bool = False  # scale queries and keys to a length of one first
    scale: float = 1.0  # of the queries


def as_rows(x: Tensor, width: int) -> Tensor:
    """[rows, width], as kernels take it. It is a view wherever it can be."""
    rows = x.reshape(-1, width)
    return rows if rows.stride(1) == 1 else rows.contiguous()


class Kernels(ABC):
    name: str
    page_order: PageOrder = "standard"
    reason: str | None = None  # why this back end runs instead of a faster one
    recordable = False  # a CUDA graph can hold its operations on a `StaticBatch`

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # the least precision that weights and products may have
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype
        self._lora_rows: LoraRows | None = None

    @property
    def note(self) -> str | None:
        """What the ready line adds to the name."""
        return self.reason

    def __str__(self) -> str:
        return f"{self.name} ({self.note})" if self.note else self.name

    @abstractmethod
    def pack(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Take in a CPU weight [outputs, inputs], or a stack of them. A gated one has the gate's rows first."""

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
    def mix(self, x: Tensor, stacks: ExpertStacks, chosen: Tensor, weights: Tensor) -> Tensor:
        """For each token, the weighted sum of its chosen experts' outputs. An expert that the stacks lack gives zeros.

        `chosen` and `weights` are [tokens, experts for each token].
        """

    @abstractmethod
    def by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        """Multiplies each head of [tokens, heads, inputs] by its own matrix, which has no bias and no gate."""

    @abstractmethod
    def convolve(self, x: Tensor, convolution: Convolution, out: Tensor, batch: Batch, cache: StateCache) -> None:
        """Convolve each row's tokens, after the inputs that its state holds, and write the batch's states."""

    @abstractmethod
    def recur(self, inputs: Recurrence, out: Tensor, batch: Batch, cache: StateCache) -> None:
        """Run each row's tokens from its state, and write the batch's states. `out` is shaped as the values."""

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
        *,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        ahead: int = 0,
        partial: Partial | None = None,
    ) -> None:
        """Write the batch's keys and values to their pages, then attend over the pages.

        Tensors are [tokens, heads * head_dim]. A token sees those before it; with a window, only that many, itself
        included. It also sees up to `ahead` later tokens of its row, as in an encoder.
        `softcap` bounds the scores by a tanh. `sinks` gives each head one more score, which has no value.
        With `partial`, tokens see only its stripe's keys. The others' are written too, so give them the spare page.
        """

    def lora_stack(self, shape: LoraShape) -> LoraStack:
        return LoraStack.plain(shape, self.device, self.dtype)

    def use_loras(self, batch: Batch, tokens: Sequence[int] | None = None) -> None:
        """Until the next call, matrices with adapters get the batch's tokens as their rows, or only these tokens."""
        self._lora_rows = LoraRows(batch, None if tokens is None else tuple(tokens))

    def _rows_to_adapt(self, matrix: Matrix, count: int) -> LoraRows | None:
        if matrix.lora is None or self._lora_rows is None:
            return None
        matrix.lora.by_token &= count == self._lora_rows.length
        return self._lora_rows if matrix.lora.by_token else None

    # These serve a model's own code, which makes hundreds of small calls in a step, on tensors of any shape.

    def product(self, x: Tensor, matrix: Matrix) -> Tensor:
        """matrix(x), along the last axis."""
        rows = as_rows(x, x.shape[-1])
        self.linear(rows, matrix, out := rows.new_empty(len(rows), matrix.outputs))
        return out.view(*x.shape[:-1], matrix.outputs)

    def normalized(self, x: Tensor, norm: Norm) -> Tensor:
        """norm(x), along the last axis."""
        rows = as_rows(x, x.shape[-1])
        self.normalize(rows, norm, out := rows.new_empty(rows.shape))
        return out.view(x.shape)

    def gelu_product(self, x: Tensor, matrix: Matrix) -> Tensor:
        """gelu(matrix(x)), along the last axis."""
        return functional.gelu(self.product(x, matrix))

    def layer_norm(self, x: Tensor, norm: CenteredNorm) -> Tensor:
        return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)

    def beside_torch(self) -> AbstractContextManager[None]:
        """For a forward pass in which torch's own operations run between these kernels."""
        return nullcontext()

    def replay(self, key: Hashable, batch: Batch, cache: KvCache, operations: Callable[[], None]) -> None:
        """Have the effect of `operations()`, maybe without calling it.

        For one key, `operations` must always make the same calls of `linear`, `normalize` and `attend_into` on the
        same memory, apart from the batch and the cache, and do nothing else.
        """
        operations()

    def invalidate_recordings(self) -> None:  # noqa: B027  most back ends record nothing
        """Drop what `replay` has recorded, because the model has reallocated a buffer."""
