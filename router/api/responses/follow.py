"""Streams a stored response's events, and waits for more until it has ended, whichever router is writing it."""

from collections.abc import Iterator

from aiohttp import web

from router.api.backend import BACKEND
from router.api.client import client_of
from router.api.jobs import WRITE_SECONDS
from router.api.responses.record import Progress, decode_progress
from router.api.responses.stored import StoredResponse, key_of, not_found
from router.api.responses.writer import ResponseWriter
from router.api.sse import named_event
from router.errors import ApiError

_SLICE_BYTES = 256 * 1024  # so much is rendered ahead of a slow reader


async def follow(http: web.Request, stored: StoredResponse, after: int, headers: dict[str, str]) -> web.StreamResponse:
    backend, client, id = http.app[BACKEND], client_of(http), stored.opening.id
    stream, writer = backend.stream(http, lambda: headers), ResponseWriter(stored.opening)

    async def send(progress: list[Progress]) -> None:
        events = writer.stream(progress, after)
        while rendered := await backend.text_pool.run(client, _next_slice, events):
            await stream.send(rendered)

    async def send_all() -> None:
        await send(stored.progress)
        count = 1 + len(stored.progress)
        while not writer.ending:
            await stream.pause(WRITE_SECONDS)
            if (chunks := await backend.store.read(key_of(client, id), count)) is None:
                raise not_found(id)
            if chunks:
                count += len(chunks)
                await send(await backend.text_pool.run(client, decode_progress, chunks))
        await stream.finish(b"")

    return await stream.serve(send_all, _interruption)


def _next_slice(events: Iterator[bytes]) -> bytes:
    rendered = bytearray()
    while len(rendered) < _SLICE_BYTES and (event := next(events, None)):
        rendered += event
    return bytes(rendered)


def _interruption(error: ApiError) -> bytes:
    """The response itself may go on, so this is no `response.failed`. OpenAI's clients raise on the key `error`."""
    return named_event(error.fields() | {"type": "error", "error": error.fields()})
