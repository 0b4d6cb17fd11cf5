"""The tokens of one forward pass, and where their keys, values and states live."""

from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node.cache.kv_cache import KvCache
from node.cache.tables import State
from node.kernels.device import upload, upload_indices
from node.kernels.pictures import Slots

T = TypeVar("T")
Ints = NDArray[np.int32]
ELSEWHERE = [State(0, [])]  # the states of a row whose recurrence another worker runs


class Span(NamedTuple):
    """Where a row's tokens are in the batch and in their sequence."""

    first: int  # the index of its first token in the batch
    length: int
    start: int  # the position of that token; the cache holds all before it
    tables: Sequence[Sequence[int]]  # for each section of the cache, the page of each block
    states: Sequence[State]  # the one at `start`, unless that is 0, and then those to write

    @property
    def end(self) -> int:
        return self.start + self.length


class Run(NamedTuple):
    """Tokens that take a recurrent state from one block to another, or to the same."""

    first: int
    length: int
    source: Sequence[int] | None  # the pages of a state block; None is a state of zeros
    target: Sequence[int]


class DeviceTokens(list[int]):
    """Token ids that exist only on the device. The list holds zeros, and gives only the length."""

    def __init__(self, ids: Tensor) -> None:
        super().__init__([0] * len(ids))
        self.ids = ids


def token_ids(tokens: Sequence[int], device: torch.device) -> Tensor:
    return tokens.ids if isinstance(tokens, DeviceTokens) else upload_indices(tokens, device)


class Batch:
    """Rows of (tokens, start, a block table for each section), laid end to end. Prefill and decode rows mix freely.

    It holds plain lists: each back end derives the index tensors that it needs, once per batch.
    """

    def __init__(self, rows: Iterable[Sequence[Any]], states: Sequence[Sequence[State]] = ()) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.spans: list[Span] = []
        self.loras: Sequence[int | None] = ()  # the slot of each row's adapter; may be empty if no row has one
        self.shifts: Sequence[int] = ()  # what earlier pictures add to each row's rotary positions; may be empty
        self.pictures: tuple[Slots, Tensor] | None = None
        # Under --dp-attention: the most tokens that any replica has, and whether any prefills. All take one graph.
        self.busiest: tuple[int, bool] | None = None
        self._derived: dict[Hashable, Any] = {}
        for row, (tokens, start, *tables) in enumerate(rows):
            if not tokens or start < 0:
                raise ValueError(f"A row has {len(tokens)} tokens at position {start}. It needs one, at 0 or later.")
            self.spans.append(Span(len(self.tokens), len(tokens), start, tables, states[row] if states else ()))
            self.tokens += tokens
            self.positions += range(start, start + len(tokens))
        if not self.spans:
            raise ValueError("A batch needs at least one row.")
        self.decodes = any(span.length == 1 for span in self.spans)
        self.longest = max(span.end for span in self.spans)  # of the sequences

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def whole(self) -> "Batch":
        """The batch that it is a share of under --cp, or else itself."""
        return self

    @property
    def prefills(self) -> bool:
        """Whether any row has more than one token."""
        return len(self.tokens) > len(self.spans)

    @property
    def last_tokens(self) -> list[int]:
        """The index of each row's last token."""
        return [span.first + span.length - 1 for span in self.spans]

    def derived(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(batch, *arguments)`, worked out once for all layers."""
        key = make, arguments
        if key not in self._derived:
            self._derived[key] = make(self, *arguments)
        found: T = self._derived[key]
        return found

    def on_device(self, device: torch.device, pack: Callable[..., Ints], *arguments: Hashable, room: int = 0) -> Tensor:
        """`pack(batch, *arguments)`, uploaded once for all layers. It is how a CUDA graph gets new inputs too.

        If the size varies among batches of as many tokens, a graph keeps `room` numbers, and fills them up with zeros.
        """
        return self.derived(_uploaded, device, pack, *arguments)

    def tables(self, cache: KvCache) -> Ints:
        """The rows' pages in this section, up to their last tokens, end to end. Checked: kernels trust them."""
        pages, size = array("i"), cache.shape.block_size
        for span in self.spans:
            needed = -(-span.end // size)
            table = span.tables[cache.section][:needed]
            if len(table) < needed:
                raise ValueError(f"A row of {span.end} tokens needs {needed} blocks, but its table has {len(table)}.")
            pages.fromlist(list(table))
        tables = np.frombuffer(pages, np.int32)
        if (least := tables.min()) < 0 or tables.max() >= cache.blocks:
            raise ValueError(f"A table names blocks {least} to {tables.max()}, but the cache has {cache.blocks}.")
        return tables

    def extents(self, block_size: int) -> Ints:
        """[rows, 4]: each row's `first`, `length` and `start`, and where its pages begin in `tables`."""
        fields, offset = array("i"), 0
        for first, length, start, _, _ in self.spans:
            fields.extend((first, length, start, offset))
            offset += -(-(start + length) // block_size)
        return np.frombuffer(fields, np.int32).reshape(-1, 4)

    def runs(self, pages: int, block_pages: int) -> list[list[Run]]:
        """Each row's tokens, cut where a state is written, and checked against a cache of this many pages."""
        rows: list[list[Run]] = []
        for span in self.spans:
            if span.states == ELSEWHERE:
                rows.append([])
                continue
            stops = [state.position for state in span.states] if span.start else [0, *(at for at, _ in span.states)]
            if stops[:1] + stops[-1:] != [span.start, span.end] or stops != sorted(set(stops)):
                raise ValueError(f"A row from {span.start} to {span.end} can't have its states at {stops}.")
            blocks = [state.pages for state in span.states]
            if any(len(block) != block_pages or min(block) < 0 or max(block) >= pages for block in blocks):
                raise ValueError(f"A state takes {block_pages} of the cache's {pages} pages, not {blocks}.")
            sources, targets = (blocks, blocks[1:]) if span.start else ([None, *blocks], blocks)
            cuts = zip(stops, stops[1:], sources, targets, strict=False)
            rows.append(
                [Run(span.first + at - span.start, end - at, source, target) for at, end, source, target in cuts]
            )
        return rows


def _uploaded(batch: Batch, device: torch.device, pack: Callable[..., Ints], *arguments: Hashable) -> Tensor:
    return upload(pack(batch, *arguments).ravel(), device)


def pack_positions(batch: Batch) -> Ints:
    return np.array(batch.positions, np.int32)


def pack_rotary_positions(batch: Batch) -> Ints:
    positions = pack_positions(batch)
    for span, shift in zip(batch.spans, batch.shifts, strict=False):
        positions[span.first : span.first + span.length] += shift
    return positions


def pack_runs(batch: Batch, cache_pages: int, block_pages: int, row_count: int = 0) -> Ints:
    """For a kernel: each row's first run and then their total | (first, length, source, target) for each | pages.

    A source or a target is the index of its pages in this list, or -1. Rows with no runs make up `row_count`.
    """
    rows = batch.runs(cache_pages, block_pages)
    rows += [[]] * (row_count - len(rows))
    firsts, runs, pages = [0], list[int](), list[int]()
    base = len(rows) + 1 + 4 * sum(map(len, rows))
    for row in rows:
        firsts.append(firsts[-1] + len(row))
        for run in row:
            source = -1 if run.source is None else base + len(pages)
            pages += run.source or ()
            runs += run.first, run.length, source, base + len(pages)
            pages += run.target
    return np.array(firsts + runs + pages, np.int32)
