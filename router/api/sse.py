"""A stream of server-sent events."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, Generic, TypeVar

import orjson
from aiohttp import web

from router.api.error_replies import unexpected
from router.errors import ApiError

T = TypeVar("T")

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_COMMENT = b": keep-alive\n\n"
_ITEMS_PER_TURN = 64  # a stream with a backlog yields to the other streams this often


def named_event(fields: dict[str, Any]) -> bytes:
    """An event that is named after its `type`."""
    return b"event: %b\ndata: %b\n\n" % (fields["type"].encode(), orjson.dumps(fields))


def data_error(error: ApiError) -> bytes:
    return b"data: %b\n\n" % error.body()


class EventStream(Generic[T]):
    """The router `put`s results, and the HTTP handler takes each with `next`, renders it and `send`s it.

    Results wait unrendered, so a reader that stalls costs little memory. The headers go out with the first event or
    keep-alive comment, and until then a failure can still be an HTTP status.
    """

    def __init__(self, http: web.Request, headers: Callable[[], dict[str, str]], keep_alive: float) -> None:
        self._http = http
        self._headers = headers
        self._keep_alive = keep_alive
        self._response = web.StreamResponse(headers=_HEADERS)
        self._items: deque[T] = deque()
        self._loop = asyncio.get_running_loop()
        self._woken: asyncio.Future[None] = self._loop.create_future()
        self._taken = 0
        self._comment_due = monotonic() + keep_alive

    def put(self, item: T) -> None:
        self._items.append(item)
        self._wake()

    async def next(self) -> T:
        """Waits for the next item, and sends keep-alive comments meanwhile."""
        self._taken += 1
        if self._taken % _ITEMS_PER_TURN == 0:
            await asyncio.sleep(0)
        while not self._items:
            if monotonic() >= self._comment_due:
                await self.send(_COMMENT)
            else:
                self._woken = self._loop.create_future()
                await self._woken
        return self._items.popleft()

    async def pause(self, seconds: float) -> None:
        """Sleeps for a handler that polls, and sends a keep-alive comment if one is due."""
        await asyncio.sleep(seconds)
        if monotonic() >= self._comment_due:
            await self.send(_COMMENT)

    async def send(self, event: bytes) -> None:
        """An empty event sends only the headers."""
        if not self._response.prepared:
            await self._send_headers()
        await self._response.write(event)
        if event:
            self._comment_due = monotonic() + self._keep_alive

    async def finish(self, event: bytes) -> None:
        if not self._response.prepared:
            await self._send_headers()
        await self._response.write_eof(event)

    async def serve(
        self, produce: Callable[[], Awaitable[None]], error_event: Callable[[ApiError], bytes] = data_error
    ) -> web.StreamResponse:
        """Runs the function that sends the events. Once the headers are out, its failure is the last event."""
        timer = asyncio.create_task(self._wake_for_comments())
        try:
            await produce()
        except ConnectionError:
            pass  # the client has left
        except Exception as error:
            if not self._response.prepared:
                raise
            reported = error if isinstance(error, ApiError) else unexpected(error, self._http)
            if (transport := self._http.transport) and not transport.is_closing():
                await self.send(error_event(reported))
        finally:
            timer.cancel()
        return self._response

    async def _send_headers(self) -> None:
        self._response.headers.update(self._headers())
        await self._response.prepare(self._http)

    def _wake(self) -> None:
        if not self._woken.done():
            self._woken.set_result(None)

    async def _wake_for_comments(self) -> None:
        """One timer for the whole stream, since a time-out on each wait would cost a timer for each token."""
        while True:
            left = self._comment_due - monotonic()
            await asyncio.sleep(left if left > 0 else self._keep_alive)
            self._wake()
