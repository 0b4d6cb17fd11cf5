"""A response that lives as long as its HTTP request, and is stored once it has ended."""

import orjson
from aiohttp import web

from router.api.backend import Backend
from router.api.body import json_reply
from router.api.client import Client
from router.api.generation import Events, StreamWriter
from router.api.responses.record import Opening, Progress, Step
from router.api.responses.recorder import Recorder, failure_of
from router.api.responses.writer import ResponseWriter
from router.api.stored_json import encode
from router.errors import ApiError
from router.generate.events import Delta, Usage
from router.store.entries import Key


class Foreground(StreamWriter):
    def __init__(
        self, backend: Backend, client: Client, recorder: Recorder, opening: Opening, *, must_store: bool
    ) -> None:
        self._backend, self._client, self._recorder, self._opening = backend, client, recorder, opening
        self._must_store = must_store
        self._writer = ResponseWriter(opening)
        self._steps: list[Step] = []

    async def respond(self, http: web.Request, *, streamed: bool) -> web.StreamResponse:
        generation = self._recorder.generation
        if streamed:
            return await generation.stream(http, self)
        progress = await generation.whole(self._record)
        await self._store(progress)
        pool = self._backend.pool_for(self._client)
        reply = await pool.run(self._client, lambda: orjson.dumps(self._writer.response([progress])))
        return json_reply(reply, generation.headers())

    def delta(self, delta: Delta) -> bytes:
        self._steps.append(self._recorder.step(delta))
        return self._events(Progress(self._steps[-1:]))

    async def end(self, usage: Usage) -> bytes:
        """The last event waits for the store, so that the client's next request can name this response."""
        progress = Progress(self._steps, self._recorder.ending(usage))
        await self._store(progress)
        last = Progress(ending=progress.ending, at=progress.at)
        return await self._backend.pool_for(self._client).run(self._client, self._events, last)

    def error(self, error: ApiError) -> bytes:
        return self._events(Progress(ending=failure_of(error)))

    def _events(self, progress: Progress) -> bytes:
        return b"".join(self._writer.stream([progress]))

    def _record(self, events: list[Events], usage: Usage) -> Progress:
        steps = [self._recorder.step(event) for event in events[0] if isinstance(event, Delta)]
        return Progress(steps, self._recorder.ending(usage))

    async def _store(self, progress: Progress) -> None:
        opening, client = self._opening, self._client
        if self._backend.store.failing and not self._must_store:  # a silent store would delay every reply
            opening.settings["store"] = False
        if not opening.settings["store"]:
            return
        chunks = await self._backend.pool_for(client).run(client, lambda: [encode(opening), encode(progress)])
        try:
            await self._backend.store.create(Key(client.tenant.name, opening.id), chunks)
        except ApiError:
            opening.settings["store"] = False
            if self._must_store:
                raise
