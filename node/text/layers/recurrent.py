"""Says each kind of recurrent layer in the terms of the one recurrence kernel. Tensors have a row for each token."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from node.cache.state_cache import StateCache, StateShape
from node.kernels.batch import Batch
from node.kernels.interface import Convolution, Kernels, Recurrence, as_rows
from node.text.layers.context import TokenShare

HEAD_CHANNELS = 128  # where a layer has no heads of its own, its state is cut into heads of at most this many channels


def convolve(kernels: Kernels, x: Tensor, convolution: Convolution, batch: Batch, cache: StateCache) -> Tensor:
    out = x.new_empty(x.shape)
    if isinstance(batch, TokenShare):
        batch.recur([x], out, lambda whole, part: kernels.convolve(whole[0], convolution, part, batch.whole, cache))
    else:
        kernels.convolve(x, convolution, out, batch, cache)
    return out


def recur(kernels: Kernels, inputs: Recurrence, batch: Batch, cache: StateCache) -> Tensor:
    out = inputs.value.new_empty(inputs.value.shape)
    if not isinstance(batch, TokenShare):
        kernels.recur(inputs, out, batch, cache)
        return out
    names = [name for name in ("query", "key", "value", "log_decay", "beta") if getattr(inputs, name) is not None]

    def own_rows(whole: list[Tensor], part: Tensor) -> None:
        gathered: dict[str, Any] = dict(zip(names, whole, strict=True))
        kernels.recur(replace(inputs, **gathered), part, batch.whole, cache)

    batch.recur([getattr(inputs, name) for name in names], out, own_rows)
    return out


def convolution_state(convolution: Convolution) -> StateShape:
    taps, channels = convolution.weight.shape
    return StateShape(-(-channels // HEAD_CHANNELS), taps - 1, min(channels, HEAD_CHANNELS))


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, *, normalize: bool
) -> tuple[Recurrence, StateShape]:
    """Gated DeltaNet, which decays by head, and Kimi's variant, which decays by key channel."""
    rows = key.shape[2]
    inputs = Recurrence(
        _flat(query), _flat(key), _flat(value), _flat(log_decay), _flat(beta), normalize=normalize, scale=rows**-0.5
    )
    return inputs, StateShape(value.shape[1], rows, value.shape[2])


def mamba2(x: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor) -> tuple[Recurrence, StateShape]:
    """`x` is [heads, channels], `step` and `a` are [heads], and `b` and `c` are [groups, state size]."""
    inputs = Recurrence(_flat(c), _flat(b), _flat(x * step[..., None]), _flat(step * a))
    return inputs, StateShape(x.shape[1], b.shape[2], x.shape[2])


def mamba(x: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor) -> tuple[Recurrence, StateShape]:
    """`x` and `step` are [channels], `a` is [channels, state size], and `b` and `c` are [state size]."""
    rates = a.unflatten(0, (-1, math.gcd(len(a), HEAD_CHANNELS))).mT.contiguous()
    return Recurrence(_flat(c), _flat(b), _flat(x * step), _flat(step), rates=rates), StateShape(*rates.shape)


def _flat(x: Tensor) -> Tensor:
    return as_rows(x, x.numel() // x.shape[0])
