"""A stream of server-sent events."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Generic, TypeVar

from aiohttp import HttpVersion11, web

from router.api.errors import ApiError, unexpected
from router.api.exchange import route_header
from router.api.keep_alive import KeepAlive
from router.request import Request

T = TypeVar("T")

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_BUFFER_BYTES = 32 * 1024
_TURN = 64  # items of a backlog that one stream takes before the others get a turn


class _Response(web.StreamResponse):
    _send_headers_immediately = False  # aiohttp's private switch; they then share a write with the first event


class EventStream(Generic[T]):
    """The handler takes items with `next`, and sends their events. While it has caught up, `write` goes around it.

    Items wait unrendered, so a reader that stalls costs only its items. The headers go out with the first event or
    comment, and until then a failure can still be an HTTP status.
    """

    __slots__ = (
        "_http",
        "_items",
        "_keep_alive",
        "_requests",
        "_response",
        "_taken",
        "_woken",
        "direct",
        "last_write",
    )

    def __init__(self, http: web.Request, requests: Sequence[Request], keep_alive: KeepAlive) -> None:
        self._http = http
        self._requests = requests
        self._keep_alive = keep_alive
        self._response = _Response(headers=_HEADERS)
        self._items: deque[T] = deque()
        self._woken: asyncio.Future[None] | None = None
        self._taken = 0
        self.last_write = monotonic()
        self.direct: asyncio.Transport | None = None  # set only while the handler waits, with nothing to do

    @property
    def waiting(self) -> int:
        return len(self._items)

    def put(self, item: T) -> None:
        self._items.append(item)
        self.wake()

    def wake(self) -> None:
        self.direct = None
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    def write(self, event: bytes) -> None:
        """Only while `direct`. It doesn't wake the handler, which would cost more than all else that a token takes."""
        if (transport := self.direct) is not None and not transport.is_closing():
            transport.write(b"%x\r\n%b\r\n" % (len(event), event))
            self.wrote()

    def wrote(self) -> None:
        """Chunks have gone straight to the transport."""
        self.last_write = monotonic()
        if self.direct is not None and self.direct.get_write_buffer_size() >= _BUFFER_BYTES:
            self.direct = None

    async def next(self) -> T:
        self._taken += 1
        if self._taken % _TURN == 0:
            await asyncio.sleep(0)
        while not self._items:
            if monotonic() >= self.last_write + self._keep_alive.seconds:
                await self.send(b": keep-alive\n\n")
                continue
            # `write` frames chunks, which HTTP/1.0 does not have.
            if self._response.prepared and self._http.version >= HttpVersion11:
                self.direct = self._http.transport
            self._woken = asyncio.Future()
            try:
                await self._woken
            finally:
                self.direct = None
        return self._items.popleft()

    async def send(self, event: bytes) -> None:
        """An empty event sends only the headers."""
        await self._prepare()
        await self._response.write(event)
        if event:
            self.last_write = monotonic()

    async def finish(self, event: bytes) -> None:
        await self._prepare()
        await self._response.write_eof(event)

    async def _prepare(self) -> None:
        if not self._response.prepared:
            self._response.headers.update(route_header(self._requests))
            await self._response.prepare(self._http)

    async def serve(self, produce: Callable[[], Awaitable[None]]) -> web.StreamResponse:
        """Runs the function that sends the events. Once the headers are out, its failure is the last event."""
        self._keep_alive.add(self)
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
        finally:
            self._keep_alive.remove(self)
        return self._response
