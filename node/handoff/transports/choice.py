"""What a transport does, and which one a pair of workers uses."""

from collections.abc import Sequence
from typing import Protocol

from adapter.addresses import address_of, split_address
from adapter.auth import Keys
from adapter.handoff import Expose, Exposed, Shard
from adapter.messages import Source
from node.cache import memory
from node.handoff.store import Destination, Store
from node.handoff.transports.caller import Caller
from node.handoff.transports.shared_memory import SharedMemory
from node.handoff.transports.tcp import Tcp
from node.settings import Transport as Choice


class Transport(Protocol):
    name: str

    def read(self, shard: Shard, blocks: Sequence[int], destination: Destination) -> None:
        """Copies the cells that the shard and the destination share. Raises ValueError or OSError if it can't.

        Either way, nothing more is written once the call has ended.
        """

    def close(self) -> None: ...


def fastest(source: Source, shard: Shard, ticket: bytes, store: Store, keys: Keys | None, choice: Choice) -> Transport:
    """Opens the fastest transport that reaches one of the source's workers."""
    address = address_of(shard.host or split_address(source.address)[0], shard.port)
    keys = keys if source.encrypted else None
    if store.agent and shard.nixl:
        from node.handoff.transports.nixl import Nixl

        with Caller(address, keys) as caller:
            return Nixl(store.agent, caller.ask(Expose(ticket), Exposed)[0])
    fd = memory.open_peer(shard.segment, source.boot_id) if shard.segment and choice != "tcp" else None
    return Tcp(Caller(address, keys), ticket) if fd is None else SharedMemory(fd)
