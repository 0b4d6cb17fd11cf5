"""The store as requests see it: limits, a deadline on each call, and failures as API errors."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from router.errors import ApiError
from router.settings import StoreSettings
from router.store.entries import END, LEASE_SECONDS, DatabaseError, Key, Lease
from router.store.location import open_database

log = logging.getLogger("baton.router")

T = TypeVar("T")

_DEADLINE_SECONDS = 4.0
_CALLS_AT_ONCE = 4  # of one tenant


class StoreDown(ApiError):
    def __init__(self) -> None:
        super().__init__(503, "The store is not answering. The router's log has the cause.", code="store_unavailable")


class Store:
    """See `Database` for what each method does. Each may raise `StoreDown`."""

    def __init__(self, settings: StoreSettings) -> None:
        self.failing = False  # the latest call failed
        self._settings, self._database = settings, open_database(settings.location)
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_CALLS_AT_ONCE))

    async def create(self, key: Key, chunks: Sequence[bytes], lease: Lease | None = None) -> None:
        seconds, cap, size = self._settings.seconds, self._settings.tenant_bytes, sum(map(len, chunks))
        if size > cap:
            raise ApiError(400, f"It would take {size} bytes to store this, and the limit is {cap}.", "store")
        async with self._turn(key.tenant):
            created = await self._call(self._database.create(key, chunks, lease, seconds, cap))
        if not created:
            message = f"Unfinished responses and videos fill the {cap} bytes that tenant {key.tenant} may store."
            raise ApiError(429, message, code="store_full")

    async def read(self, key: Key, start: int = 0, stop: int | None = None) -> list[bytes] | None:
        async with self._turn(key.tenant):
            return await self._call(self._database.read(key, start, stop))

    async def ids(self, tenant: str, above: str, below: str, descending: bool, limit: int) -> list[str]:
        async with self._turn(tenant):
            return await self._call(self._database.ids(tenant, above, below, descending, limit))

    async def write(
        self, key: Key, holder: str | None, chunks: Mapping[int, bytes], lease_seconds: float | None = LEASE_SECONDS
    ) -> bool:
        return await self._call(self._database.write(key, holder, chunks, lease_seconds))

    async def append(self, key: Key, holder: str, chunk: bytes, lease_seconds: float = LEASE_SECONDS) -> bool:
        """With an empty chunk, only renews the lease."""
        return await self.write(key, holder, {END: chunk} if chunk else {}, lease_seconds)

    async def finish(self, key: Key, holder: str | None, chunk: bytes) -> bool:
        """Appends an entry's last chunk."""
        return await self.write(key, holder, {END: chunk}, None)

    async def claim(self, holder: str, models: Collection[str], limit: int) -> list[Key]:
        return await self._call(self._database.claim(holder, models, limit))

    async def delete(self, key: Key) -> bool:
        async with self._turn(key.tenant):
            return await self._call(self._database.delete(key))

    async def close(self) -> None:
        await self._database.close()

    @asynccontextmanager
    async def _turn(self, tenant: str) -> AsyncIterator[None]:
        """A tenant's calls queue among themselves, so only a few stand before another's or a lease's renewal."""
        turns = self._turns[tenant]
        queued = turns.locked()
        async with turns:
            if queued and self.failing:  # or each would wait out the deadlines of all before it
                raise StoreDown
            yield

    async def _call(self, call: Awaitable[T]) -> T:
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS):
                result = await call
        except (DatabaseError, TimeoutError) as error:
            if not self.failing:
                log.warning("The store has failed: %s", str(error) or f"no answer in {_DEADLINE_SECONDS:g} seconds")
            self.failing = True
            raise StoreDown from None
        finally:
            # redis-py sends under `asyncio.wait_for`, which in Python 3.11 drops a cancellation that comes as it ends.
            if task.cancelling() > cancellations:
                raise asyncio.CancelledError
        if self.failing:
            log.info("The store answers again")
        self.failing = False
        return result
