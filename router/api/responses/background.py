"""The job of a background response.

A client reads only what has reached the store, and only a lease's holder can write there. So it gets each token once,
however many routers have a go at the response.
"""

import asyncio
import time

from router.api.access import Access
from router.api.backend import Backend
from router.api.client import Client
from router.api.jobs import Job, Jobs
from router.api.responses.record import Opening, Progress, Step
from router.api.responses.recorder import Recorder, failure_of
from router.api.responses.restore import restore
from router.api.responses.stored import StoredResponse
from router.api.responses.writer import ID_PREFIX
from router.api.stored_json import encode
from router.errors import ApiError
from router.generate.events import Delta, Event, Usage
from router.store.entries import Key, Lease


def _lease_name(base: str, adapted: bool) -> str:
    """A router from before adapters doesn't look for the longer name, so it never runs such a job on the base.

    The name leaves out which adapter, so that the job is still claimed, and ended, once that has been unloaded.
    """
    return f"{base} with an adapter" if adapted else base


class ResponseJob(Job[Progress]):
    id_prefix = ID_PREFIX

    def __init__(self, backend: Backend, key: Key, holder: str | None = None) -> None:
        super().__init__(backend, key, holder)
        self._steps: list[Step] = []  # not yet written
        self._fingerprint: str | None = None

    @staticmethod
    def lease_names(base: str) -> list[str]:
        return [_lease_name(base, adapted) for adapted in (False, True)]

    async def start(self, jobs: Jobs, client: Client, recorder: Recorder, opening: Opening) -> None:
        client.quota.check(recorder.generation.requests[0].tokens, time.monotonic())
        chunk = await self._backend.pool_for(client).run(client, encode, opening)
        name = _lease_name(recorder.model.base, bool(recorder.model.lora))
        await self._store.create(self.key, [chunk], Lease(self.holder, name))
        # A write that has timed out may still land. This first progress shows that the client got no error for it.
        # It names any version that was drawn, since the stored prompt is in that version's tokens.
        await self._store.append(self.key, self.holder, encode(Progress(fingerprint=recorder.model.fingerprint)))
        jobs.spawn(self, self.begin(client, self._generate(recorder)))

    @property
    def _has_news(self) -> bool:
        return bool(self._steps)

    async def _write_news(self) -> bool:
        chunk = b""
        if self._steps:
            progress = Progress(self._steps, fingerprint=self._fingerprint)
            self._steps, self._progressed_at, chunk = [], progress.at, encode(progress)
        return await self._store.append(self.key, self.holder, chunk)

    def _failure(self, error: ApiError) -> Progress:
        return Progress(ending=failure_of(error))

    async def _finish(self, ending: Progress) -> None:
        await self._store.finish(self.key, self.holder, encode(ending))

    async def _resume(self, access: Access) -> Progress:
        chunks = await self._store.read(self.key) or []
        if len(chunks) < 2:
            await self._abandon()
        stored = await asyncio.to_thread(StoredResponse.decode, chunks)
        self._progressed_at = stored.progress[-1].at
        with self._admitted(access, sum(map(len, chunks))) as client:
            return await self._generate(await restore(self._backend, client, stored))

    async def _generate(self, recorder: Recorder) -> Progress:
        # The step that ends the output is written with the ending, so no router takes over an output that is whole.
        closing, last = list[Step](), asyncio.Queue[Usage | Exception]()

        def put(event: Event | Exception) -> None:
            if isinstance(event, Delta):
                self._fingerprint = recorder.generation.requests[0].fingerprint
                (closing if event.finish else self._steps).append(recorder.step(event))
            elif isinstance(event, Usage | Exception):
                last.put_nowait(event)

        with recorder.generation.running(put):
            if isinstance(usage := await last.get(), Exception):
                raise usage
        return Progress(closing, recorder.ending(usage))
