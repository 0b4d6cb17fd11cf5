"""A stream of server-sent events."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Generic, TypeVar

from aiohttp import HttpVersion11, web

from router.api.errors import ApiError, unexpected
from router.api.exchange import route_header
from router.request import Request

T = TypeVar("T")

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_BUFFER_BYTES = 32 * 1024
_TURN = 64  # items of a backlog that one stream takes before the others get a turn


class Outbox:
    """Sends a step's tokens together, once all are rendered.

    A write runs much kernel code and may hand the core to a reader, after which Python starts with cold caches.
    """

    def __init__(self) -> None:
        self._flushes: list[Callable[[], None]] = []

    def add(self, flush: Callable[[], None]) -> None:
        if not self._flushes:
            asyncio.get_running_loop().call_soon(self._send)
        self._flushes.append(flush)

    def _send(self) -> None:
        flushes, self._flushes = self._flushes, []
        for flush in flushes:
            flush()


class EventStream(Generic[T]):
    """The handler takes items with `next`, and sends their events. While it has caught up, `write` goes around it.

    Items wait unrendered, so a reader that stalls costs only its items. The headers go out with the first event or
    comment, and until then a failure can still be an HTTP status.
    """

    def __init__(self, http: web.Request, requests: Sequence[Request], keep_alive: float, outbox: Outbox) -> None:
        self._http = http
        self._requests = requests
        self._keep_alive = keep_alive
        self._outbox = outbox
        self._held: list[bytes] = []  # events that go before any other
        self._response = web.StreamResponse(headers=_HEADERS)
        self._items: asyncio.Queue[T] = asyncio.Queue()
        self._taken = 0
        self._last_write = monotonic()
        self._direct: asyncio.Transport | None = None  # set only while the handler waits, with nothing to do

    def put(self, item: T) -> None:
        self._direct = None
        self._items.put_nowait(item)

    def writable(self) -> bool:
        return self._direct is not None

    def write(self, event: bytes) -> None:
        """Sends without waking the handler, which would cost more than all else that a token takes."""
        if not self._held:
            self._outbox.add(self._flush)
        self._held.append(event)

    def _flush(self) -> None:
        """A handler that has been woken meanwhile sends the held events with its own."""
        if (transport := self._direct) is not None and self._held and not transport.is_closing():
            events = self._after_held(b"")
            transport.write(b"%x\r\n%b\r\n" % (len(events), events))
            self._last_write = monotonic()
            if transport.get_write_buffer_size() >= _BUFFER_BYTES:
                self._direct = None

    def _after_held(self, event: bytes) -> bytes:
        events = b"".join(self._held) + event
        self._held.clear()
        return events

    async def next(self) -> T:
        self._taken += 1
        if self._taken % _TURN == 0:
            await asyncio.sleep(0)
        while self._items.empty():
            patience = self._last_write + self._keep_alive - monotonic()
            if patience <= 0:
                await self.send(b": keep-alive\n\n")
                continue
            # `write` frames chunks, which HTTP/1.0 does not have.
            if self._response.prepared and self._http.version >= HttpVersion11:
                self._direct = self._http.transport
            try:
                async with asyncio.timeout(patience):
                    return await self._items.get()
            except TimeoutError:
                continue
            finally:
                self._direct = None
        return self._items.get_nowait()

    async def send(self, event: bytes) -> None:
        """An empty event sends only the headers."""
        await self._prepare()
        if events := self._after_held(event):
            await self._response.write(events)
            self._last_write = monotonic()

    async def finish(self, event: bytes) -> None:
        await self._prepare()
        await self._response.write_eof(self._after_held(event))

    async def _prepare(self) -> None:
        if not self._response.prepared:
            self._response.headers.update(route_header(self._requests))
            await self._response.prepare(self._http)

    async def serve(self, produce: Callable[[], Awaitable[None]]) -> web.StreamResponse:
        """Runs the function that sends the events. Once the headers are out, its failure is the last event."""
        try:
            await produce()
        except ConnectionError:
            pass  # the client has left
        except Exception as error:
            if not self._response.prepared:
                raise
            reported = error if isinstance(error, ApiError) else unexpected(error, self._http)
            if (transport := self._http.transport) and not transport.is_closing():
                await self.send(b"data: %b\n\n" % reported.body())
        return self._response
