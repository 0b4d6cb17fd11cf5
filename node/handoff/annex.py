"""Carries a head's annex across a handoff. It is about one layer's worth, so it rides in the `Chunk` message."""

from collections.abc import Sequence

import torch
from msgspec import structs

from adapter.handoff import AnnexPages, Cells, Chunk
from node.cache.annex import Annex
from node.cache.layout import CacheLayout
from node.handoff.orders import convert, sections_of
from node.handoff.pages import DevicePages

MOST_BYTES = 16 * 2**20  # in one chunk, since the handoff's thread copies them
_WHOLE = Cells((0, 1), (0, 1))


class AnnexStore:
    """Thread-safe. Ranks need not have the same head, or any: a rank that can't use these bytes ignores them."""

    def __init__(self, name: str, annex: Annex, target: CacheLayout) -> None:
        self._name, self._layout, self._target = name, annex.layout, target
        self._pages = DevicePages(annex.rows, _WHOLE)
        self._hidden_size = annex.hidden.shape[1]
        self.most_pages = max(1, MOST_BYTES // self._pages.page_bytes)  # of the target's, in one chunk

    def on_host(self, pages: int) -> "AnnexStore":
        """One for the same head, beside this many pages of a tier."""
        return AnnexStore(
            self._name, Annex(self._layout, pages, torch.device("cpu"), self._hidden_size), self._target.whole
        )

    def attach(self, chunk: Chunk) -> Chunk:
        if not (pages := self._with_annex(chunk, chunk.blocks)):
            return chunk
        with self._pages.copying():
            rows = self._pages.download(self._pages.gather(pages, _WHOLE))
        return structs.replace(chunk, annex=AnnexPages(self._name, self._layout.order, rows.tobytes()))

    def adopt(self, chunk: Chunk, into: Sequence[int]) -> None:
        """If the sender has no such head, the pages are cleared of their last owner's, and the head guesses worse."""
        if not (pages := self._with_annex(chunk, into)):
            return
        sent, size, device = chunk.annex, (len(pages), self._pages.page_bytes), self._pages.tensor.device
        with self._pages.copying():
            if sent and sent.name == self._name and len(sent.data) == size[0] * size[1]:
                rows = torch.frombuffer(bytearray(sent.data), dtype=torch.uint8).view(size).to(device)
                convert(rows, [0] * len(pages), self._layout, sent.order, self._layout.order)
            else:
                rows = torch.zeros(size, dtype=torch.uint8, device=device)
            self._pages.scatter(pages, _WHOLE, rows)

    def _with_annex(self, chunk: Chunk, pages: Sequence[int]) -> list[int]:
        """Those of the first section. Trial pages lie beyond the annex."""
        by_section = zip(pages, sections_of(chunk, self._target), strict=True)
        return [page for page, section in by_section if section == 0 and page < len(self._pages.tensor)]
