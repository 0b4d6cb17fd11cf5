"""The tokens of one forward pass, and where their keys, values and states live."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from node.cache.tables import State

T = TypeVar("T")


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

    @property
    def blocks(self) -> Sequence[int]:
        return self.tables[0]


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


class Batch:
    """Rows of (tokens, start, a block table for each section), laid end to end. Prefill and decode rows mix freely.

    It holds plain lists: each back end derives the index tensors that it needs, once per batch.
    """

    def __init__(self, rows: Iterable[Sequence[Any]], states: Sequence[Sequence[State]] = ()) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.spans: list[Span] = []
        self._derived: dict[Hashable, Any] = {}
        for row, (tokens, start, *tables) in enumerate(rows):
            if not tokens or start < 0:
                raise ValueError(f"A row has {len(tokens)} tokens at position {start}. It needs one, at 0 or later.")
            self.spans.append(Span(len(self.tokens), len(tokens), start, tables, states[row] if states else ()))
            self.tokens += tokens
            self.positions += range(start, start + len(tokens))
        if not self.spans:
            raise ValueError("A batch needs at least one row.")

    def __len__(self) -> int:
        return len(self.tokens)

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

    def section(self, number: int) -> "Batch":
        """The same rows with that section's tables first, which are the ones that kernels read."""
        return self.derived(Batch._from_section, number) if number else self

    def _from_section(self, number: int) -> "Batch":
        view = copy(self)
        view.spans, view._derived = [span._replace(tables=span.tables[number:]) for span in self.spans], {}
        return view

    def tables(self, block_size: int, blocks: int) -> list[Sequence[int]]:
        """Each row's blocks up to its last token, checked against a cache of `blocks` blocks."""
        tables = []
        for span in self.spans:
            needed = -(-span.end // block_size)
            table = span.blocks[:needed]
            if len(table) < needed:
                raise ValueError(f"A row of {span.end} tokens needs {needed} blocks, but its table has {len(table)}.")
            if min(table) < 0 or max(table) >= blocks:
                raise ValueError(f"A table names blocks {min(table)} to {max(table)}, but the cache has {blocks}.")
            tables.append(table)
        return tables

    def runs(self, pages: int, block_pages: int) -> list[list[Run]]:
        """Each row's tokens, cut where a state is written, and checked against a cache of this many pages."""
        rows = []
        for span in self.spans:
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


def pack_runs(rows: list[list[Run]]) -> list[int]:
    """For a kernel: each row's first run and then their total | (first, length, source, target) for each | pages.

    A source or a target is the index of its pages in this list, or -1.
    """
    firsts, runs, pages = [0], list[int](), list[int]()
    base = len(rows) + 1 + 4 * sum(map(len, rows))
    for row in rows:
        firsts.append(firsts[-1] + len(row))
        for run in row:
            source = -1 if run.source is None else base + len(pages)
            pages += run.source or ()
            runs += run.first, run.length, source, base + len(pages)
            pages += run.target
    return firsts + runs + pages
