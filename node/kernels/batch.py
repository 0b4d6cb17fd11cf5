"""The tokens of one forward pass, and where their keys and values live."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Span(NamedTuple):
    """Where a row's tokens are in the batch and in their sequence."""

    first: int  # the index of its first token in the batch
    length: int
    start: int  # the position of that token; the cache holds all before it
    blocks: Sequence[int]

    @property
    def end(self) -> int:
        return self.start + self.length


class Batch:
    """Rows of (tokens, start, block table), laid end to end. Prefill chunks and decode rows mix freely.

    It holds plain lists: each back end derives the index tensors that it needs, once per batch.
    """

    def __init__(self, rows: Iterable[tuple[Sequence[int], int, Sequence[int]]]) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.spans: list[Span] = []
        for tokens, start, blocks in rows:
            if not tokens or start < 0:
                raise ValueError(f"A row has {len(tokens)} tokens at position {start}. It needs one, at 0 or later.")
            self.spans.append(Span(len(self.tokens), len(tokens), start, blocks))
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
