"""How a router stops taking work, and learns when the requests that it has are answered."""

import asyncio
import logging
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from router.errors import ApiError

log = logging.getLogger("baton.router")


class Drain:
    def __init__(self) -> None:
        self.has_begun = False
        self._open = 0  # requests for a model's work
        self._idle = asyncio.Event()
        self._idle.set()

    def install(self, app: web.Application) -> None:
        app.middlewares.append(self._count_open)
        app.on_response_prepare.append(self._close_connection)

    async def run(self, seconds: float) -> None:
        """Refuses new requests from now on, and waits at most this long for the open ones."""
        self.has_begun = True
        log.info("draining %d open requests", self._open)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)

    @web.middleware
    async def _count_open(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not request.path.startswith("/v1/") or request.method != "POST":
            return await handler(request)
        if self.has_begun:
            raise ApiError(503, "This router is shutting down. Retry, and another will answer.")
        self._open += 1
        self._idle.clear()
        try:
            return await handler(request)
        finally:
            self._open -= 1
            if not self._open:
                self._idle.set()

    async def _close_connection(self, request: web.Request, response: web.StreamResponse) -> None:
        """A kept-alive connection would bring each of the client's retries back to this draining router."""
        if self.has_begun:
            response.force_close()
            response.headers["Connection"] = "close"  # aiohttp has already set this header
