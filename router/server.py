"""A router's process, from its first poll to its last stream."""

import asyncio
import gc
import logging
import resource
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from adapter.auth import Keys
from router.api.app import make_app
from router.api.operator_routes import OperatorRoutes
from router.errors import ApiError
from router.observe.page.status import in_flight_of
from router.observe.request_log import RequestLog
from router.ranks.discovery import Discovery
from router.runtime import RouterRuntime
from router.settings import RouterSettings
from router.workers import Line

log = logging.getLogger("baton.router")


class Router:
    def __init__(self, settings: RouterSettings, line: Line | None = None) -> None:
        keys = Keys(settings.secret) if settings.secret else None
        self._settings = settings
        self.runtime = RouterRuntime(settings.dispatch, keys)
        self.runtime.dispatcher.registry.orchestrated = bool(settings.rank_names)
        self._discovery = Discovery(self.runtime, settings.ranks, settings.rank_names)
        self._tracing = None
        if settings.otlp_endpoint:
            from router.observe.tracing import Tracing

            self._tracing = Tracing(settings.otlp_endpoint)
        request_log = RequestLog(self.runtime, self._tracing.trace if self._tracing else None)
        self._operator_routes = OperatorRoutes(self.runtime, self._discovery, request_log, settings, keys, line)
        self._open = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        # Each stream takes one descriptor and each rank up to four, and the usual soft limit is 1,024.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        app = make_app(self.runtime, api_key=self._settings.api_key)
        app.middlewares.append(self._count)
        app.on_response_prepare.append(self._hang_up)
        app.add_routes(self._operator_routes.routes())
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
        duties = self._discovery, self._operator_routes.workers, self._operator_routes.history
        tasks = [asyncio.create_task(duty.run()) for duty in duties]
        await runner.setup()
        try:
            await self._catch_up()
            await web.SockSite(runner, listener, backlog=4096).start()
            gc.freeze()
            gc.set_threshold(50_000)  # at the default, a collection interrupts every few requests
            yield
        finally:
            for task in tasks:
                task.cancel()
            self.runtime.dispatcher.end_all("This router is shutting down.")
            await runner.cleanup()
            self.runtime.stop()
            if self._tracing:
                self._tracing.close()

    @web.middleware
    async def _count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not request.path.startswith("/v1/") or request.method != "POST":
            return await handler(request)
        if self._operator_routes.draining:
            raise ApiError(503, "This router is shutting down. Retry, and another will answer.")
        self._open += 1
        self._idle.clear()
        try:
            return await handler(request)
        finally:
            self._open -= 1
            if not self._open:
                self._idle.set()

    async def _hang_up(self, request: web.Request, response: web.StreamResponse) -> None:
        """Or a client's pool would bring each retry back to this draining router."""
        if self._operator_routes.draining:
            response.force_close()
            response.headers["Connection"] = "close"  # aiohttp has chosen its own by now

    async def until_ready(self) -> None:
        """Waits until every rank that it was given takes work."""
        await self._until_pooled(len(self._settings.ranks))

    async def _catch_up(self) -> None:
        """A worker that has been restarted meets the others' ranks before it takes a connection."""
        if addresses := in_flight_of(await self._operator_routes.workers.gather("ranks")):
            self._discovery.register(addresses)
            with suppress(TimeoutError):  # one of them may be draining, or die just now
                await asyncio.wait_for(self._until_pooled(len(addresses)), self._settings.dispatch.rank_timeout)

    async def _until_pooled(self, count: int) -> None:
        ready, registry = asyncio.Event(), self.runtime.dispatcher.registry

        def check() -> None:
            if sum(len(pool) for pools in registry.pools.values() for pool in pools) >= count:
                ready.set()

        self.runtime.on_change = check
        try:
            await ready.wait()
        finally:
            self.runtime.on_change = lambda: None

    async def drain(self) -> None:
        """Fails /ready, and waits until the open requests are answered or the grace period is over."""
        self._operator_routes.draining = True
        log.info("draining %d open requests", self._open)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), self._settings.grace_period)
