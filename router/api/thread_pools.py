"""Threads for the work that must stay off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from router.errors import failure
from router.request import Outcome

T = TypeVar("T")
Args = TypeVarTuple("Args")


class BoundedPool:
    """Each kind of work has a pool, so that a small prompt never waits behind a huge one, a schema or an image."""

    def __init__(self, name: str, threads: int, capacity: int) -> None:
        self._name = name
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix=f"api-{name}")
        self._free = capacity

    async def admit(self, job: Callable[[*Args], T], *args: *Args) -> T:
        """Like `run`, but answers 429 if the pool is full. For requests that have not been admitted yet."""
        if self._free <= 0:
            raise failure(Outcome.OVERLOADED, f"The router has too much {self._name} work waiting. Try again soon.")
        return await self.run(job, *args)

    async def run(self, job: Callable[[*Args], T], *args: *Args) -> T:
        self._free -= 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pool, job, *args)
        finally:
            self._free += 1

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
