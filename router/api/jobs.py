"""Runs the work that outlives its HTTP request, and takes over that whose router has gone.

A job is an open entry in the store, which only its lease's holder can write. A job that meets a passing fault simply
stops: its lease lapses, and it is taken over like the job of a dead router.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Generic, NoReturn, TypeVar

from aiohttp import web

from router.api.access import Access
from router.api.backend import Backend
from router.api.client import Client
from router.errors import ApiError, failure, router_fault
from router.ids import new_id
from router.request import Origin, Refusal
from router.store.entries import LEASE_SECONDS, Key
from router.store.store import StoreDown

log = logging.getLogger("baton.router")

WRITE_SECONDS = 0.1  # news goes to the store in batches, this far apart
CLAIM_SECONDS = 1.0
CLAIMED_AT_ONCE = 32
PATIENCE_SECONDS = 3600.0  # a job that meets passing faults fails after so long without progress

Ending = TypeVar("Ending")


class Job(ABC, Generic[Ending]):
    """One lease's worth of work on an entry. `Ending` is what closes the entry."""

    id_prefix: ClassVar[str]

    def __init__(self, backend: Backend, key: Key, holder: str | None = None) -> None:
        self.key, self.holder = key, holder or new_id()
        self._backend, self._store = backend, backend.store
        self._progressed_at = time.time()

    async def begin(self, client: Client, work: Coroutine[Any, Any, Ending]) -> None:
        with client.quota.held():
            await self._under_lease(work)

    async def take_over(self, access: Access) -> None:
        await self._under_lease(self._resume(access))

    async def _under_lease(self, work: Coroutine[Any, Any, Ending]) -> None:
        """Writes the news that `work` makes, and keeps the lease, until it returns."""
        task, written_at = asyncio.create_task(work), time.monotonic()
        try:
            with suppress(StoreDown):
                while not task.done() or self._has_news:
                    await asyncio.wait([task], timeout=WRITE_SECONDS)
                    if self._has_news or time.monotonic() - written_at > LEASE_SECONDS / 4:
                        written_at = time.monotonic()
                        if not await self._write_news():
                            return  # it was cancelled, deleted or taken over
                if ending := self._ending_of(task):
                    await self._finish(ending)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def _ending_of(self, task: asyncio.Task[Ending]) -> Ending | None:
        """None if another try may do better."""
        try:
            return task.result()
        except Refusal as refusal:
            error = failure(refusal.outcome, str(refusal))
        except ApiError as raised:
            error = raised
        except Exception:
            log.exception("The job %s failed in the router", self.key.id)
            error = router_fault()
        passing = error.status in (429, 503) and time.time() - self._progressed_at < PATIENCE_SECONDS
        return None if passing else self._failure(error)

    async def _abandon(self) -> NoReturn:
        await self._store.delete(self.key)
        raise ApiError(503, "The job was deleted, or its client was told that it could not be stored.")

    @contextmanager
    def _admitted(self, access: Access, stored_bytes: int) -> Iterator[Client]:
        """Counts a job that is taken over against its tenant's limits on this router."""
        if (quota := access.quota_of(self.key.tenant)) is None:
            raise ApiError(503, f"The tenant {self.key.tenant} is no longer known.")
        quota.admit(time.monotonic())
        with quota.held():
            yield Client(Origin(new_id(), tenant=quota.tenant), quota, stored_bytes)

    @staticmethod
    @abstractmethod
    def lease_names(base: str) -> list[str]:
        """The names under which a router that serves this model claims such jobs, as `Lease.model`."""

    @abstractmethod
    async def _resume(self, access: Access) -> Ending:
        """Does the rest of the work, from what the store holds."""

    @property
    @abstractmethod
    def _has_news(self) -> bool: ...

    @abstractmethod
    async def _write_news(self) -> bool:
        """Renews the lease even if there is none. False if the lease is lost."""

    @abstractmethod
    def _failure(self, error: ApiError) -> Ending: ...

    @abstractmethod
    async def _finish(self, ending: Ending) -> None: ...


class Jobs:
    def __init__(self, backend: Backend, access: Access, kinds: Sequence[type[Job[Any]]]) -> None:
        self._backend, self._access, self._store, self._kinds = backend, access, backend.store, kinds
        self._running: dict[asyncio.Task[None], Job[Any]] = {}
        self._claiming: asyncio.Task[None] | None = None

    def spawn(self, job: Job[Any], run: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(run)
        self._running[task] = job
        task.add_done_callback(self._running.pop)

    async def open(self, app: web.Application) -> None:
        self._claiming = asyncio.create_task(self._claim())

    async def close(self, app: web.Application) -> None:
        """Gives up the leases, so that another router takes over at once."""
        jobs, tasks = list(self._running.values()), [*self._running, *filter(None, [self._claiming])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(self._store.append(job.key, job.holder, b"", 0) for job in jobs), return_exceptions=True)

    async def _claim(self) -> None:
        while True:
            await asyncio.sleep(CLAIM_SECONDS)
            try:
                holder = new_id()
                bases = {model.base for model in self._backend.gateway.models().values()}
                names = [name for base in bases for kind in self._kinds for name in kind.lease_names(base)]
                for key in await self._store.claim(holder, names, CLAIMED_AT_ONCE):
                    kind = next(kind for kind in self._kinds if key.id.startswith(kind.id_prefix))
                    job = kind(self._backend, key, holder)
                    self.spawn(job, job.take_over(self._access))
            except StoreDown:
                pass  # the store logs its own faults
            except Exception:
                log.exception("Looking for jobs to take over failed")


JOBS = web.AppKey("jobs", Jobs)
