"""Splits attention, convolutions and recurrences among workers where the model's own code gives every worker's heads.

A worker computes its own heads, and keeps only their cache. The other heads of the result are zeros, unless the
workers add theirs up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from msgspec import structs
from torch import Tensor

from node.cache.state_cache import StateShape
from node.kernels.interface import Convolution, Recurrence
from node.text.layers.attention import Latent
from node.text.layers.part import Part
from node.text.layers.shares import Channels, Heads
from node.text.models.transformers.hooks import Pass


@dataclass
class Cut:
    """A worker's share of one call."""

    own: Heads | Channels
    width: int  # of each head of the result
    summed: bool  # what follows needs every worker's heads
    convolution: Convolution | None = None  # its own channels' weights, from their first use on

    @property
    def is_empty(self) -> bool:
        return not self.own.own


class SplitPass(Pass):
    """Hands each call on to `inner`, unless none of it is this worker's."""

    def __init__(self, inner: Pass, cuts: Sequence[Cut | None], part: Part) -> None:
        """`cuts` has an entry for each call, which is None if the model gives only this worker's heads anyway."""
        self._inner, self._cuts, self._part = inner, iter(cuts), part

    def make_mask(self, *arguments: Any, **options: Any) -> Tensor:
        return self._inner.make_mask(*arguments, **options)

    def attend_heads(
        self, query: Tensor, key: Tensor, value: Tensor, latent: Latent | None, options: dict[str, Any]
    ) -> Tensor:
        if (cut := next(self._cuts)) is None:
            return self._inner.attend_heads(query, key, value, latent, options)
        heads = cast(Heads, cut.own)
        if cut.is_empty:
            return self._joined(cut, query.new_zeros(len(query), heads.total, cut.width))
        if options.get("s_aux") is not None:
            options = options | {"s_aux": heads.take(options["s_aux"], 0)}
        own = self._inner.attend_heads(heads.take(query), heads.take_keys(key), heads.take_keys(value), latent, options)
        return self._joined(cut, heads.spread(own))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, latent: int, options: dict[str, Any]) -> Tensor:
        return self._inner.attend(query, key, value, latent, options)

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        if (cut := next(self._cuts)) is None:
            return self._inner.convolve(x, convolution)
        channels = cast(Channels, cut.own)
        if cut.is_empty:
            return self._joined(cut, x.new_zeros(x.shape))
        if cut.convolution is None:
            bias = None if convolution.bias is None else channels.take(convolution.bias)
            cut.convolution = replace(convolution, weight=channels.take(convolution.weight).contiguous(), bias=bias)
        return self._joined(cut, channels.spread(self._inner.convolve(channels.take(x), cut.convolution)))

    def recur(self, inputs: Recurrence, shape: StateShape) -> Tensor:
        if (cut := next(self._cuts)) is None:
            return self._inner.recur(inputs, shape)
        heads = cast(Heads, cut.own)
        if cut.is_empty:
            return self._joined(cut, inputs.value.new_zeros(inputs.value.shape))
        own = self._inner.recur(own_recurrence(inputs, heads), structs.replace(shape, heads=len(heads.own)))
        return self._joined(cut, heads.spread(own.unflatten(1, (len(heads.own), -1))).flatten(1))

    def _joined(self, cut: Cut, result: Tensor) -> Tensor:
        if cut.summed:
            self._part.sum(result := result.contiguous())
        return result


def own_recurrence(inputs: Recurrence, heads: Heads) -> Recurrence:
    return replace(
        inputs,
        query=heads.take_keys(inputs.query),
        key=heads.take_keys(inputs.key),
        value=heads.take(inputs.value),
        log_decay=heads.take(inputs.log_decay),
        beta=None if inputs.beta is None else heads.take(inputs.beta),
        rates=None if inputs.rates is None else heads.take(inputs.rates, 0),
    )
