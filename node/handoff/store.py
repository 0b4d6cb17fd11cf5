"""One worker's share of its rank's cache, as the handoff sees it."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec import structs

from adapter.handoff import Cells, Chunk, Shard
from adapter.wire import MAX_FRAME
from node.cache.kv_cache import PageOrder, reorder
from node.cache.layout import CacheLayout
from node.handoff.annex import AnnexStore
from node.handoff.orders import convert, labels_of, sections_of, split_labels
from node.handoff.pages import STAGED_BYTES, Pages, Rows
from node.handoff.pieces import overlap
from node.handoff.spans import Holding, Ints, Spans, Stretch

if TYPE_CHECKING:
    from node.handoff.nixl_agent import Agent


@dataclass(frozen=True)
class Store:
    """Thread-safe."""

    boot_id: str
    pages: Pages
    trial_pages: range  # pages of zeros after the cache's own, with which peers try a link
    layout: CacheLayout
    shard: Shard
    listener: socket.socket  # for the peers' streams
    agent: "Agent | None" = None
    annex: AnnexStore | None = None  # on the lead of a rank that proposes with a head

    def page_bytes_of(self, shard: Shard) -> int:
        """Of any worker with which this one can pair."""
        if shard.ways.share:
            return shard.ways.share.page_bytes
        whole = self.layout.whole
        return shard.cells.count * (whole.sections[0].cell_bytes if whole.is_grid else whole.page_bytes)

    def own_pages(self, pages: Sequence[int]) -> list[int]:
        """Those of the rank's pages that this worker holds, by its own numbers."""
        ways = self.shard.ways
        return [page // ways.holders for page in pages if page % ways.holders == ways.holder]

    def check(self, pages: Sequence[int], cells: Cells) -> None:
        """Raises ValueError unless one read may ask for these."""
        if not cells.count or overlap(cells, self.shard.cells) != cells or max(pages) >= self.trial_pages.stop:
            raise ValueError(f"this worker lacks {cells} of block {max(pages)}")
        if len(pages) * cells.count * self.pages.cell_bytes > MAX_FRAME:
            raise ValueError(f"{len(pages)} blocks are more than one read may have")

    def read(self, pages: Sequence[int], cells: Cells) -> Rows:
        """A copy of the given cells, in this cache's order."""
        self.check(pages, cells)
        with self.pages.copying():
            return self.pages.download(self.pages.gather(pages, cells))

    def read_spans(self, spans: Spans) -> Rows:
        """A copy. Raises ValueError unless one read may ask for these."""
        spans.check(self.pages.tensor.numel())
        if spans.nbytes > MAX_FRAME:
            raise ValueError(f"{spans.nbytes} bytes are more than one read may have")
        with self.pages.copying():
            return self.pages.download(self.pages.gather_spans(spans))

    def offer(self, chunk: Chunk) -> Chunk:
        """The chunk as it goes on the wire, where `blocks` are what `read_tiled` takes."""
        chunk = self.annex.attach(chunk) if self.annex else chunk
        if self.layout.order == "tiled":
            return chunk
        return structs.replace(chunk, blocks=labels_of(chunk, self.layout), pages=chunk.blocks)

    def read_tiled(self, blocks: Sequence[int], cells: Cells) -> Rows:
        """For an older receiver, which knows no other order."""
        if self.layout.order == "tiled":
            return self.read(blocks, cells)
        pages, sections = split_labels(blocks, self.layout)
        self.check(pages, cells)
        with self.pages.copying():
            rows = self.pages.gather(pages, cells)
            convert(rows, sections, self.layout, self.layout.order, "tiled")
            return self.pages.download(rows)

    def adopt(self, chunk: Chunk, into: Sequence[int], order: PageOrder) -> None:
        """Converts the pages that the chunk was copied into from the sender's order to this cache's."""
        if self.annex:
            self.annex.adopt(chunk, into)
        if order == self.layout.order:
            return
        pages, sections = self.pages, sections_of(chunk, self.layout)
        at_once = max(1, STAGED_BYTES // 4 // pages.page_bytes)  # converting makes several copies
        with pages.copying():
            for at in range(0, len(into), at_once):
                some = slice(at, at + at_once)
                rows = pages.gather(into[some], pages.cells)
                convert(rows, sections[some], self.layout, order, self.layout.order)
                pages.scatter(into[some], pages.cells, rows)

    def adopt_spans(
        self, held: Holding, stretches: Sequence[Stretch], blocks: Sequence[Ints], order: PageOrder
    ) -> None:
        """`adopt`, for the bytes that `held.locate` finds."""
        pages, whole = self.pages, self.layout.whole
        for shape in set(whole.sections) if order != whole.order else ():
            if not (spans := held.of_shape(shape, whole).locate(stretches, blocks, whole)).nbytes:
                continue
            with pages.copying():
                for some in map(spans.pick, spans.pieces(STAGED_BYTES // 4, len(spans.sizes))):
                    cells = pages.gather_spans(some).view(-1, shape.cell_bytes)
                    pages.scatter_spans(some, reorder(cells, shape, order, whole.order).flatten())
