"""Which ranks a router polls: those that it was given, those that keep registering, and those that DNS names."""

import asyncio
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Protocol

from adapter.addresses import address_of, split_address
from adapter.registration import REPEAT_SECONDS
from router.ranks.state import RankState

FORGET_SECONDS = 5 * REPEAT_SECONDS
LOOKUP_SECONDS = 1.0
MAX_RANKS = 10_000


class Connections(Protocol):
    @property
    def ranks(self) -> Mapping[str, RankState]: ...

    def clock(self) -> float: ...

    def add(self, address: str) -> None: ...

    def remove(self, address: str) -> None: ...


class Discovery:
    def __init__(self, connections: Connections, fixed: Iterable[str], names: Iterable[str]) -> None:
        self._names = list(names)
        self._connections = connections
        self._fixed = dict.fromkeys(fixed)
        self._seen: dict[str, float] = {}
        self._changing = asyncio.Event()  # while its ranks are all fixed, there is nothing to wake up for
        for address in self._fixed:
            connections.add(address)

    def register(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            if address not in self._fixed:
                if address not in self._seen and len(self._seen) >= MAX_RANKS:
                    raise ValueError(f"this router already has {MAX_RANKS} ranks")
                self._seen[address] = self._connections.clock()
                self._connections.add(address)
                self._changing.set()

    async def run(self) -> None:
        """Forgets a rank once nothing names it and it no longer answers. One that still answers may be draining."""
        if not self._names:
            await self._changing.wait()
        while True:
            await asyncio.gather(*map(self._look_up, self._names), asyncio.sleep(LOOKUP_SECONDS))
            now = self._connections.clock()
            for address, seen in list(self._seen.items()):
                if now - seen > FORGET_SECONDS and self._connections.ranks[address].lease is None:
                    del self._seen[address]
                    self._connections.remove(address)

    async def _look_up(self, name: str) -> None:
        """One port is enough to find a node, since each of its ranks names the others."""
        host, port = split_address(name)
        # A headless Service has no record while it has no pods.
        with suppress(OSError, ValueError):
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
            for node in {str(entry[4][0]) for entry in found}:
                first = self._connections.ranks.get(address_of(node, port))
                siblings = first.payload.sibling_ports if first and first.known else []
                self.register(address_of(node, each) for each in (port, *siblings))
