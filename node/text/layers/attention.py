"""Paged attention. A worker holds whole heads, and under --cp one stripe of each sequence's blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from node.cache.layout import Cache
from node.kernels.batch import Batch
from node.kernels.interface import Kernels, Matrix, Rotary
from node.kernels.stripe import Partial
from node.text.layers.context import TokenShare


@dataclass(frozen=True, slots=True)
class Attention:
    kernels: Kernels
    index: int  # among the needs of the cache's layout. Layers that share their keys and values have the same.
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None

    def into(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, batch: Batch, cache: Cache,
        rotary: Rotary | None = None, both_ways: Sequence[tuple[slice, Batch]] = (),
    ) -> None:  # fmt: skip
        """`both_ways` has the runs of the whole batch whose tokens also see each other, such as a picture's."""
        section, layer = cache.layout.slots[self.index]
        pages = cache.sections[section]

        def attend(
            inputs: Sequence[Tensor],
            out: Tensor,
            rows: Batch,
            ahead: int,
            sinks: Tensor | None,
            partial: Partial | None,
        ) -> None:
            query, key, value = inputs
            self.kernels.attend_into(
                query, key, value, out, rows, pages, layer, self.scale, self.window, rotary,
                softcap=self.softcap, sinks=sinks, ahead=ahead, partial=partial,
            )  # fmt: skip

        if not isinstance(batch, TokenShare):
            attend((query, key, value), out, batch, 0, self.sinks, None)
            for at, run in both_ways:
                attend((query[at], key[at], value[at]), out[at], run, len(run) - 1, self.sinks, None)
            return
        latent = pages.shape.latent  # such a value is a part of its key, so it need not travel

        def over_stripe(inputs: list[Tensor], out: Tensor, partial: Partial) -> None:
            inputs = [*inputs, inputs[1][:, :latent]] if latent else inputs
            attend(inputs, out, batch.whole, 0, None, partial)
            for at, run in both_ways:
                attend([x[at] for x in inputs], out[at], run, len(run) - 1, None, partial._replace(lse=partial.lse[at]))

        heads = query.shape[1] // pages.shape.head_dim
        batch.attend([query, key] if latent else [query, key, value], out, heads, self.sinks, over_stripe)


@dataclass(frozen=True, slots=True)
class Latent:
    """Lets latent attention (MLA) run on the compressed vectors themselves, as one KV head that all heads share.

    The projection that would expand a latent into keys moves to the queries, and that for values moves to the result.
    """

    kernels: Kernels
    keys: Matrix  # for each head, from its unrotated query channels to the latent's
    values: Matrix  # for each head, from the latent's channels to its value's

    def absorb(self, query: Tensor) -> Tensor:
        """[tokens, heads, unrotated + rotated] to [tokens, heads, latent + rotated]."""
        plain = self.keys.inputs
        return torch.cat([self.kernels.by_head(query[..., :plain], self.keys), query[..., plain:]], dim=2)

    def expand(self, attended: Tensor) -> Tensor:
        return self.kernels.by_head(attended, self.values)
