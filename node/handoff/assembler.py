"""Serves a receiver from an older release, which reads only rectangles of unsharded pages.

To it, a rank whose shares are not such rectangles, or whose pages lie on several holders, looks like one worker. The
lead collects each page from them all.
"""

from collections.abc import Sequence
from contextlib import closing

import numpy as np
import torch
from msgspec import structs

from adapter.auth import Keys
from adapter.handoff import Access, Chunk, Read, Shard
from adapter.wire import MAX_FRAME
from node.handoff.orders import convert
from node.handoff.pages import HostPages, Rows
from node.handoff.pieces import overlap
from node.handoff.spans import Blocks, Holding, Ints, Stretch, blocks_of, stretches_of, supplies
from node.handoff.store import Store
from node.handoff.transports.zmq_reads import ZmqReads


class Assembler:
    """For the thread of the lead's handoff socket."""

    def __init__(self, store: Store, followers: Sequence[tuple[str, Shard]], keys: Keys | None, ticket: bytes) -> None:
        self._store, self._keys, self._ticket, self._whole = store, keys, ticket, store.layout.whole
        self._addresses = {shard: address for address, shard in followers}
        assert self._whole.cells is not None
        self._shard = Shard.of(self._whole.cells, store.shard.host, store.shard.port, Access())
        self._supplies = supplies([store.shard, *self._addresses], Holding.of(self._shard, self._whole), self._whole)
        self._offered: dict[int, tuple[Stretch, Ints]] = {}  # by page: its place in its block, and that block's pages

    def offer(self, chunk: Chunk) -> Chunk:
        """The chunk as it goes on the wire. A newer receiver reads straight from its `parts`."""
        pages = chunk.pages or chunk.blocks
        stretches = stretches_of(chunk, self._whole) if pages else []
        tables = blocks_of(stretches, pages, chunk.edges, self._whole) if pages else ()
        for (group, indices, _), blocks in zip(stretches, tables, strict=True):
            for block, index in ((block, index) for block in blocks for index in indices):
                self._offered[int(block[index])] = Stretch(group, range(index, index + 1), 1), block[None]
        return structs.replace(chunk, blocks=pages, pages=[], shards=[self._shard], parts=chunk.shards)

    def read(self, read: Read) -> Rows:
        """In the tiled order. Raises ValueError or OSError."""
        whole, cells, count = self._whole, self._shard.cells, len(read.blocks)
        if not read.cells.count or overlap(read.cells, cells) != read.cells or set(read.blocks) - self._offered.keys():
            raise ValueError(f"this rank has not offered {read.cells} of these blocks")
        if count * whole.page_bytes * read.cells.count // cells.count > MAX_FRAME:
            raise ValueError(f"{count} blocks are more than one read may have")
        stretches, theirs = zip(*map(self._offered.__getitem__, read.blocks), strict=True)
        ours = [np.full_like(block, row) for row, block in enumerate(theirs)]
        staged = HostPages(torch.zeros(count, whole.page_bytes, dtype=torch.uint8), cells)
        for supply in self._supplies:
            held = Blocks(stretches, theirs, ours).between(supply.shard.ways, self._shard.ways)
            sources = supply.theirs.locate(held.stretches, held.theirs, whole)
            if not sources.nbytes:
                continue
            if supply.shard in self._addresses:
                with closing(ZmqReads(self._addresses[supply.shard], self._keys)) as follower:
                    follower.fill_spans(data := np.empty(sources.nbytes, np.uint8), sources, self._ticket)
            else:
                data = self._store.read_spans(sources)
            staged.scatter_spans(supply.ours.locate(held.stretches, held.ours, whole), torch.from_numpy(data))
        convert(staged.tensor, [each.section(whole) for each in stretches], whole, whole.order, "tiled")
        return staged.download(staged.gather(range(count), read.cells))
