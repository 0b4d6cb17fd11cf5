"""Paged attention. A worker holds whole heads, so sharding needs nothing here."""

from dataclasses import dataclass

import torch
from torch import Tensor

from node.cache.layout import Cache
from node.kernels.batch import Batch
from node.kernels.interface import Kernels, Matrix, Rotary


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
        rotary: Rotary | None = None, ahead: int = 0,
    ) -> None:  # fmt: skip
        section, layer = cache.layout.slots[self.index]
        self.kernels.attend_into(
            query, key, value, out, batch, cache.sections[section], layer,
            self.scale, self.window, rotary, softcap=self.softcap, sinks=self.sinks, ahead=ahead,
        )  # fmt: skip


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
