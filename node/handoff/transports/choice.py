"""The ways in which a worker reads another's cache."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from adapter.auth import Keys
from adapter.handoff import Expose, Exposed, Read, Served, Shard
from adapter.messages import Source
from adapter.sockets import address_of, split_address
from node.cache import memory
from node.handoff.pieces import overlap, runs
from node.handoff.transports.caller import Caller
from node.settings import Transport as Choice

if TYPE_CHECKING:
    from node.handoff.store import Landing, Store


class Transport(Protocol):
    name: str

    def read(self, shard: Shard, blocks: Sequence[int], landing: "Landing") -> None:
        """Copies what the shard has of the landing's cells. Raises ValueError or OSError if it can't.

        Either way, nothing more is written once the call has ended.
        """

    def close(self) -> None: ...


class Tcp:
    name = "tcp"

    def __init__(self, caller: Caller, ticket: bytes) -> None:
        self._caller, self._ticket = caller, ticket

    def read(self, shard: Shard, blocks: Sequence[int], landing: "Landing") -> None:
        store = landing.store
        cells = overlap(shard.cells, store.shard.cells)
        _, data = self._caller.ask(Read(self._ticket, list(blocks), cells), Served)
        received = np.frombuffer(data, np.uint8).reshape(len(blocks), cells.count * store.cell_bytes)
        found = runs(cells, store.shard.cells, store.cell_bytes)
        for row, block in zip(landing.rows(), received, strict=True):
            for source, target, size in found:
                row[target : target + size] = block[source : source + size]

    def close(self) -> None:
        self._caller.close()


class SharedMemory:
    """Reads the sender's cache with `pread`. Unlike a mapping, that takes no page faults on either side."""

    name = "shm"

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def read(self, shard: Shard, blocks: Sequence[int], landing: "Landing") -> None:
        store = landing.store
        found = runs(shard.cells, store.shard.cells, store.cell_bytes)
        first, end = found[0].source, found[-1].source + found[-1].size
        # One call for a block, since each must win the GIL back. So other workers' heads are read too, and dropped.
        dropped = np.empty(end - first, np.uint8).data
        for row, block in zip(landing.rows(), blocks, strict=True):
            buffers, at = [], first
            for source, target, size in found:
                buffers += [dropped[: source - at], row.data[target : target + size]]
                at = source + size
            if os.preadv(self._fd, buffers, block * shard.cells.count * store.cell_bytes + first) != end - first:
                raise ValueError(f"the sender has no block {block}")

    def close(self) -> None:
        os.close(self._fd)


def fastest(
    source: Source, shard: Shard, ticket: bytes, store: "Store", keys: Keys | None, choice: Choice
) -> Transport:
    """Opens the way to one of the source's workers."""
    address = address_of(shard.host or split_address(source.address)[0], shard.port)
    keys = keys if source.encrypted else None
    if store.agent and shard.nixl:
        with Caller(address, keys) as caller:
            return store.agent.connect(caller.ask(Expose(ticket), Exposed)[0])
    fd = memory.open_peer(shard.segment, source.boot_id) if shard.segment and choice != "tcp" else None
    return Tcp(Caller(address, keys), ticket) if fd is None else SharedMemory(fd)
