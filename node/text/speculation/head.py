"""Proposes with a head: one layer that reads the target's hidden states.

The head's slot i holds the target's hidden state at position i with token i + 1, and predicts token i + 2.
For each further token, the head's own output stands in for the hidden state.
"""

from collections.abc import Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from node.cache.layout import Cache, CacheLayout
from node.kernels.batch import Batch, DeviceTokens, token_ids
from node.kernels.device import upload_indices
from node.kernels.interface import Kernels
from node.settings import ModelSettings
from node.text.graphs import MOST_TOKENS, with_graphs
from node.text.layers.part import WHOLE
from node.text.models.model import Model
from node.text.speculation.model_proposer import ModelProposer
from node.text.speculation.proposer import Stem
from node.text.step import Proposal, Row


class Head(Protocol):
    kernels: Kernels
    cache_layout: CacheLayout
    hidden_size: int
    weight_bytes: int

    def read(self, output: Tensor) -> Tensor:
        """A new tensor of [tokens, hidden_size], from what the target's `forward` gave."""

    def forward(self, batch: Batch, cache: Cache, wanted: Sequence[int], hidden: Tensor) -> Tensor:
        """Writes the batch's keys and values, and gives the `wanted` tokens' outputs."""

    def logits(self, output: Tensor, target: Model) -> Tensor:
        """Float32, over the target's vocabulary."""


class HeadProposer(ModelProposer):
    """It follows every step, since the target's hidden states are gone afterwards.

    A row that resumes a text, after a prefix hit or a handoff, starts from the hidden state in its previous page.
    """

    reads_hidden = True

    def __init__(self, name: str, identity: str, head: Head, settings: ModelSettings, context_length: int) -> None:
        """Two ranks of one model swap annexes if their heads have the same `identity`."""
        super().__init__(head.kernels, head.cache_layout, head.weight_bytes, head.hidden_size)
        self.name, self.annex_name = name, f"{identity}-{head.cache_layout.name}"
        self._head, self._settings = head, settings
        self._run = _Recorded(head, context_length)
        self._hidden = torch.empty(0)  # of the step's tokens
        # For a task whose last row had proposals: that row's start, and its hidden states. The next row tells which
        # of them was the last to be kept.
        self._verified: dict[str, tuple[int, Tensor]] = {}

    def start(self, target: Model, pages: int) -> None:
        super().start(target, pages)
        self._target = target
        self._run.record(self.annex.cache, self._settings)

    def follow(self, rows: Sequence[Row], batch: Batch, hidden: Tensor | None) -> None:
        assert hidden is not None
        with self._kernels.beside_torch():
            self._hidden = self._head.read(hidden)
            slots = self._slots(rows, batch)
            self._keep_hidden(rows, batch)
        if slots:
            self._run(slots[0], self.annex.cache, [], slots[1])

    def propose(self, stems: Sequence[Stem]) -> list[Proposal]:
        output = self._hidden

        def run(kept: list[int], rows: list[tuple[int, int, Stem]]) -> Tensor:
            nonlocal output
            batch = Batch(([token], slot, stem.row.tables[0]) for token, slot, stem in rows)
            output = self._run(batch, self.annex.cache, range(len(rows)), output[self._index(kept)])
            return self._head.logits(output, self._target)

        def feed(kept: list[int], growing: list[tuple[Stem, Proposal]]) -> Tensor:
            return run(kept, [(each.tokens[-1], stem.position + len(each.tokens) - 1, stem) for stem, each in growing])

        first = run([stem.last_kept for stem in stems], [(stem.output[-1], stem.position - 1, stem) for stem in stems])
        return self._sample(stems, first, feed)

    def release(self, task: str) -> None:
        self._verified.pop(task, None)

    def _slots(self, rows: Sequence[Row], batch: Batch) -> tuple[Batch, Tensor] | None:
        """The slots that the step's tokens complete: the one before each row, and those within it."""
        size, count = self._settings.block_size, len(batch)
        pages = [row.tables[0][max(row.start - 1, 0) // size] for row in rows]
        hidden = [self._hidden, self.annex.hidden[self._index(pages)].to(self._hidden.dtype)]
        # `hidden_at` indexes the rows of `hidden`, joined. `token_at` indexes the batch's tokens followed by `later`,
        # which holds the first token of each unfinished prompt's next chunk.
        own_rows, hidden_at, token_at, later = [], list[int](), list[int](), list[int]()
        for number, (row, (first, length, start, *_)) in enumerate(zip(rows, batch.spans, strict=True)):
            before = count + number
            began, verified = self._verified.pop(row.task, (0, None))
            if verified is not None and began < start <= began + len(verified):
                before = count + len(rows) + len(hidden) - 2
                hidden.append(verified[start - 1 - began, None])
            tokens = list(range(first + (not start), first + length))
            if not row.last:  # a handoff may take this chunk's pages before the next chunk is computed
                tokens.append(count + len(later))
                later.append(_token_at(row, start + length))
            if tokens:
                own_rows.append(([0] * len(tokens), max(start - 1, 0), row.tables[0]))
                hidden_at += ([before] * (start > 0) + list(range(first, first + length)))[: len(tokens)]
                token_at += tokens
        if not own_rows:
            return None
        ids = torch.cat([token_ids(batch.tokens, self._kernels.device), self._index(later)])
        own = Batch(own_rows)
        own.tokens = DeviceTokens(ids[self._index(token_at)])
        return own, torch.cat(hidden)[self._index(hidden_at)]

    def _keep_hidden(self, rows: Sequence[Row], batch: Batch) -> None:
        size, latest = self._settings.block_size, dict[int, int]()  # for each page, the index of its latest token
        for row, (first, length, start, *_) in zip(rows, batch.spans, strict=True):
            for block in range(start // size, -(-(start + length) // size)):
                latest[row.tables[0][block]] = first + min((block + 1) * size - start, length) - 1
            if row.proposed:
                self._verified[row.task] = start, self._hidden[first : first + length]
        self.annex.hidden[self._index(list(latest))] = self._hidden[self._index(list(latest.values()))].float()

    def _index(self, numbers: list[int]) -> Tensor:
        return upload_indices(numbers, self._kernels.device)


def _token_at(row: Row, position: int) -> int:
    prompt = row.work.prompt
    return prompt[position] if position < len(prompt) else row.work.output[position - len(prompt)]


class _Recorded:
    """Runs a head, under CUDA graphs where it can. To them it is a model whose hidden states are at a fixed address."""

    part, graphs = WHOLE, ""

    def __init__(self, head: Head, context_length: int) -> None:
        self.kernels, self.context_length, self._head = head.kernels, context_length, head
        self._graphed: Any = self
        self._hidden = torch.empty(0)

    def record(self, cache: Cache, settings: ModelSettings) -> None:
        if self.kernels.recordable:
            dtype, device = self.kernels.activation_dtype, self.kernels.device
            self._hidden = torch.zeros(MOST_TOKENS, self._head.hidden_size, dtype=dtype, device=device)
            self._graphed = with_graphs(cast(Model, self), cache, settings)

    def forward(self, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
        return self._head.forward(batch, cache, wanted, self._hidden[: len(batch)])

    def __call__(self, batch: Batch, cache: Cache, wanted: Sequence[int], hidden: Tensor) -> Tensor:
        if self._graphed is self or len(batch) > len(self._hidden):
            return self._head.forward(batch, cache, wanted, hidden)
        self._hidden[: len(batch)] = hidden
        output: Tensor = self._graphed.forward(batch, cache, wanted)
        return output
