"""Paged attention in plain torch: gather each row's pages, then call torch's own attention."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from node.cache.kv_cache import KvCache, rounded
from node.kernels.batch import Batch
from node.kernels.stripe import NO_KEYS, Partial, Stripe


class Group(NamedTuple):
    """Rows that share one call of torch's attention."""

    tokens: Tensor  # [rows, length]: indices into the batch
    positions: Tensor  # [rows, length]
    tables: Tensor  # [rows, blocks], padded


class PagedAttention:
    """The index tensors of one batch, which all its layers share."""

    def __init__(self, batch: Batch, cache: KvCache) -> None:
        self.cache = cache
        size, device = cache.shape.block_size, cache.device
        tables = [table.tolist() for table in np.split(batch.tables(cache), batch.extents(size)[1:, 3])]
        self.positions = positions = torch.tensor(batch.positions, device=device)
        blocks = [
            table[at // size]
            for span, table in zip(batch.spans, tables, strict=True)
            for at in range(span.start, span.end)
        ]
        self._block = torch.tensor(blocks, device=device)
        self._slot = positions % size

        # Rows of one length go together if their contexts are within a factor of two, which bounds the padding.
        alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        for row, span in enumerate(batch.spans):
            alike[span.length, max(span.end, 255).bit_length()].append(row)
        self._groups = []
        for (length, _), rows in alike.items():
            width = max(len(tables[row]) for row in rows)
            padded = [[*tables[row], *[tables[row][0]] * (width - len(tables[row]))] for row in rows]
            firsts = torch.tensor([batch.spans[row].first for row in rows], device=device)
            tokens = firsts[:, None] + torch.arange(length, device=device)
            self._groups.append(Group(tokens, positions[tokens], torch.tensor(padded, device=device)))

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Store [tokens, kv heads, head_dim]."""
        shape, (keys, values) = self.cache.shape, self.cache.layers[layer]
        for pages, x in [(keys, key)] if shape.latent else [(keys, key), (values, value)]:
            x = functional.pad(x, (0, shape.padded_dim - shape.head_dim))
            pages[self._block, :, self._slot] = rounded(x, shape.dtype)

    def attend(
        self,
        layer: int,
        query: Tensor,
        out: Tensor,
        scale: float,
        window: int | None,
        ahead: int,
        softcap: float | None,
        sinks: Tensor | None,
        dtype: torch.dtype,
        partial: Partial | None,
    ) -> None:
        """`query` and `out` are [tokens, heads, head_dim]. The products are in `dtype`."""
        for group in self._groups:
            number, ways = partial.stripe if partial else Stripe()
            if number >= (blocks := group.tables.shape[1]):
                continue
            key, value = (x.to(dtype) for x in self._gather(layer, group.tables[:, number::ways]))
            keys = torch.arange(blocks * self.cache.shape.block_size, device=key.device).view(blocks, -1)
            positions, keys = group.positions[:, None, :, None], keys[number::ways].flatten()
            behind = positions - keys
            visible = (behind >= -ahead) & (keys <= positions[:, :, -1:])  # [rows, 1, length, context]
            if window:
                visible &= behind < window
            # A mask alone would not do: a stale NaN times a weight of zero is still NaN.
            stale = ~visible.any(2)[..., None]
            key, value = key.masked_fill(stale, 0), value.masked_fill(stale, 0)
            queries = query[group.tokens].transpose(1, 2).to(key.dtype)
            if softcap or sinks is not None or self.cache.shape.latent or partial:
                attended, lse = _by_definition(queries, key, value, visible, scale, softcap, sinks)
                if partial:
                    partial.lse[group.tokens] = lse.transpose(1, 2)
            else:
                attended = functional.scaled_dot_product_attention(
                    queries, key, value, visible, scale=scale, enable_gqa=True
                )
            out[group.tokens] = attended.transpose(1, 2).to(out.dtype)

    def _gather(self, layer: int, tables: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values as [rows, kv heads, context, head_dim]."""
        shape = self.cache.shape
        key, value = (pages[tables].transpose(1, 2).flatten(2, 3) for pages in self.cache.layers[layer])
        return key[..., : shape.head_dim], value[..., : shape.value_dim]


def _by_definition(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """What torch's attention doesn't offer, and the log-sum-exps.

    The heads that share a KV head go together, so that it is not repeated.
    """
    shape = query.shape[:3]  # [rows, heads, length]
    scores = (query.reshape(*key.shape[:2], -1, key.shape[3]) @ key.mT).view(*shape, -1).float() * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(3, keepdim=True).clamp_min(NO_KEYS)
    weights = (scores - (total if sinks is None else total.logaddexp(sinks[:, None, None]))).exp().to(value.dtype)
    return (weights.view(*key.shape[:2], -1, key.shape[2]) @ value).view(*shape, -1), total[..., 0]
