"""Which ranks a router polls: those that it was given, and those that keep registering."""

import asyncio
from collections.abc import Iterable

from adapter.registration import REPEAT_SECONDS
from router.cluster import Cluster

FORGET_SECONDS = 5 * REPEAT_SECONDS
MAX_RANKS = 10_000


class Membership:
    def __init__(self, cluster: Cluster, fixed: Iterable[str]) -> None:
        self._cluster = cluster
        self._fixed = dict.fromkeys(fixed)
        self._seen: dict[str, float] = {}
        for address in self._fixed:
            cluster.add(address)

    def register(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            if address not in self._fixed:
                if address not in self._seen and len(self._seen) >= MAX_RANKS:
                    raise ValueError(f"this router already has {MAX_RANKS} ranks")
                self._seen[address] = self._cluster.clock()
                self._cluster.add(address)

    async def run(self) -> None:
        """Forgets a rank once nothing names it and it no longer answers. One that still answers may be draining."""
        while True:
            await asyncio.sleep(REPEAT_SECONDS)
            now = self._cluster.clock()
            for address, seen in list(self._seen.items()):
                if now - seen > FORGET_SECONDS and self._cluster.links[address].lease is None:
                    del self._seen[address]
                    self._cluster.remove(address)
