"""Runs a rank's step on one of its holders, under --dp-attention and --cp. `node/cache/holders.py` has the terms."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from node.cache.holders import Holders
from node.cache.layout import Cache
from node.cache.tables import State
from node.kernels.batch import ELSEWHERE, Batch, DeviceTokens, Span
from node.kernels.device import take_rows, upload_indices
from node.kernels.pictures import pictures_among
from node.kernels.static_batch import StaticBatch
from node.kernels.stripe import Stripe
from node.settings import ModelSettings
from node.text.graphs import GraphedModel, with_graphs
from node.text.layers.context import TokenShare
from node.text.models.model import Model
from node.text.pipeline import Arrival, run_layers


class HolderModel:
    """Looks like its model, and runs this holder's share of a replica's batch. It is what a CUDA graph records."""

    def __init__(self, model: Model) -> None:
        part = model.part
        assert part.dispatch is not None
        self._model, self._dispatch, self._taps = model, part.dispatch, list[int]()
        self._stripe = Stripe(part.holder % part.sharding.cp, part.sharding.cp)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def tap(self, layers: Sequence[int]) -> None:
        self._taps = list(layers)
        self._model.tap(layers)

    def widened(self, cache: Cache, settings: ModelSettings) -> "WideModel":
        """All of a rank's workers must call this together, once the lead has its proposer."""
        self._share_taps()
        self._dispatch.start_counting(cache.device)
        return WideModel(with_graphs(self, cache, settings))

    def _share_taps(self) -> None:
        """Has every worker tap the layers that the lead's proposer reads."""
        tapped = torch.tensor([layer in self._taps for layer in range(self._model.layer_count + 1)]).int()
        dist.broadcast(tapped, 0)
        if self._model.part.worker and tapped.any():
            self.tap(tapped.nonzero()[:, 0].tolist())

    @torch.inference_mode()
    def forward(self, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
        """`wanted` counts only this holder's tokens. A graph's recording gets them all."""
        own = batch
        if self._stripe.ways > 1:
            own = TokenShare(batch, self._stripe, self._model.part.context_group)
            own.take_tokens()
        if isinstance(batch, StaticBatch):
            self._dispatch.capacity = len(own)
        with self._model.kernels.beside_torch():
            # Asked for fewer, a model may leave out its last layer's experts, for which the other holders wait.
            return take_rows(self._model.forward(own, cache, range(len(own))), wanted)


class WideModel:
    """Takes a batch for the whole rank, with the rank's page numbers. Only the lead gets hidden states back."""

    def __init__(self, model: Model) -> None:
        """`model` is a `HolderModel`, or its graphs."""
        part = model.part
        assert part.dispatch is not None
        self._model, self._part, self._dispatch, self._holders = model, part, part.dispatch, Holders.of(part.sharding)
        self._replica, self._stripe = divmod(part.holder, part.sharding.cp)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def forward(self, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
        return self.start(batch, cache, wanted)()

    @torch.inference_mode()
    def start(self, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Arrival:
        stripes, lengths, own_rows = self._holders.stripes, [0] * self._holders.replicas, list[int]()
        places = list[tuple[int, int]]()  # for each token: its replica, and its index in that replica's batch
        for row, span in enumerate(batch.spans):
            replica = self._holders.replica(_page_of(span, cache))
            places += ((replica, lengths[replica] + token) for token in range(span.length))
            lengths[replica] += span.length
            if replica == self._replica:
                own_rows.append(row)
        holders = [places[token][0] * stripes + places[token][1] % stripes for token in wanted]
        own_wanted = [
            places[token][1] // stripes for token, at in zip(wanted, holders, strict=True) if at == self._part.holder
        ]

        own = self._own_batch(batch, own_rows, cache) if own_rows else _idle_batch(cache)
        own.busiest = max(lengths), batch.prefills
        size = self._model.size_for(own) if isinstance(self._model, GraphedModel) else None
        live = len(range(self._stripe, lengths[self._replica], stripes))
        self._dispatch.begin(live, -(-size.tokens // stripes) if size else None)
        return self._to_lead(run_layers(self._model, own, cache, own_wanted or [0]), holders)

    def _own_batch(self, batch: Batch, rows: list[int], cache: Cache) -> Batch:
        """These rows, with this holder's page numbers."""
        spans = [batch.spans[row] for row in rows]
        own = Batch(
            (
                (batch.tokens[span.first : span.first + span.length], span.start, *self._own_tables(span, cache))
                for span in spans
            ),
            [self._own_states(span.states) for span in spans],
        )
        own.loras = [batch.loras[row] for row in rows] if batch.loras else ()
        own.shifts = [batch.shifts[row] for row in rows] if batch.shifts else ()
        tokens = [token for span in spans for token in range(span.first, span.first + span.length)]
        if batch.pictures and not set(tokens).isdisjoint(batch.pictures[0].indices):
            own.pictures = pictures_among(*batch.pictures, tokens)
        if isinstance(batch.tokens, DeviceTokens):
            own.tokens = DeviceTokens(batch.tokens.ids[upload_indices(tokens, cache.device)])
        return own

    def _own_tables(self, span: Span, cache: Cache) -> list[list[int]]:
        own, tables = slice(self._stripe, None, self._holders.stripes), []
        for table in span.tables:
            tables.append([cache.spare] * len(table))  # takes the writes to other stripes' blocks
            tables[-1][own] = map(self._holders.local, table[own])
        return tables

    def _own_states(self, states: Sequence[State]) -> list[State]:
        if states and self._holders.holder(states[0].pages[0]) != self._part.holder:
            return ELSEWHERE
        return [State(position, list(map(self._holders.local, pages))) for position, pages in states]

    def _to_lead(self, hidden: Tensor, holders: list[int]) -> Arrival:
        """`holders` has the one that computed each wanted token."""
        part, sharding = self._part, self._part.sharding
        # As in `run_stage`, the end of a pipeline sends a row even if none is wanted.
        counts = np.bincount(holders, minlength=sharding.holders).clip(int(sharding.pp > 1))
        if part.worker:
            if part.last and not part.tp_rank and counts[part.holder]:
                dist.send(hidden.contiguous(), 0)
            return lambda: hidden[:0]
        rows = hidden.new_empty(counts.sum(), hidden.shape[1] if part.last else self._model.hidden_size)
        arrivals = []
        for holder, theirs in enumerate(rows.split_with_sizes(counts.tolist())):
            if not (sender := part.peer(sharding.pp - 1) + holder * sharding.tp):
                theirs.copy_(hidden[: len(theirs)])
            elif len(theirs):
                arrivals.append(dist.irecv(theirs, sender))
        next_row = [itertools.count(first) for first in (counts.cumsum() - counts).tolist()]
        order = upload_indices([next(next_row[holder]) for holder in holders], rows.device)

        def wait() -> Tensor:
            for arrival in filter(None, arrivals):
                arrival.wait()
            return rows[order]

        return wait


def _page_of(span: Span, cache: Cache) -> int:
    """One that the row writes."""
    return span.tables[0][(span.end - 1) // cache.layout.block_size] if span.tables else span.states[-1].pages[0]


def _idle_batch(cache: Cache) -> Batch:
    """A token of padding, with which a holder that has no request serves its experts to the others."""
    return Batch([([0], 0, *[[cache.spare]] * len(cache.layout.sections))], [ELSEWHERE])
