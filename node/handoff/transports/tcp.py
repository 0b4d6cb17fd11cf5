"""Reads a peer's blocks by asking its handoff socket for their bytes."""

from collections.abc import Sequence

import numpy as np

from adapter.handoff import Read, Served, Shard
from node.handoff.pieces import overlap, runs
from node.handoff.store import Destination
from node.handoff.transports.caller import Caller


class Tcp:
    name = "tcp"

    def __init__(self, caller: Caller, ticket: bytes) -> None:
        self._caller, self._ticket = caller, ticket

    def read(self, shard: Shard, blocks: Sequence[int], destination: Destination) -> None:
        store = destination.store
        cells = overlap(shard.cells, store.shard.cells)
        _, data = self._caller.ask(Read(self._ticket, list(blocks), cells), Served)
        received = np.frombuffer(data, np.uint8).reshape(len(blocks), cells.count * store.cell_bytes)
        found = runs(cells, store.shard.cells, store.cell_bytes)
        for row, block in zip(destination.rows(), received, strict=True):
            for source, target, size in found:
                row[target : target + size] = block[source : source + size]

    def close(self) -> None:
        self._caller.close()
