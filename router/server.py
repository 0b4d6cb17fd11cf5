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
from router.api.operator_routes import Operations
from router.errors import ApiError
from router.observe.page.status import in_flight_of
from router.observe.request_log import Journal
from router.ranks.discovery import Membership
from router.runtime import Cluster
from router.settings import RouterSettings
from router.workers import Line

log = logging.getLogger("baton.router")


class Router:
    def __init__(self, settings: RouterSettings, line: Line | None = None) -> None:
        keys = Keys(settings.secret) if settings.secret else None
        self._settings = settings
        self.cluster = Cluster(settings.dispatch, keys)
        self.cluster.dispatcher.fleet.orchestrated = bool(settings.rank_names)
        self._membership = Membership(self.cluster, settings.ranks, settings.rank_names)
        self._tracing = None
        if settings.otlp_endpoint:
            from router.observe.tracing import Tracing

            self._tracing = Tracing(settings.otlp_endpoint)
        journal = Journal(self.cluster, self._tracing.trace if self._tracing else None)
        self._operations = Operations(self.cluster, self._membership, journal, settings, keys, line)
        self._open = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        # Each stream takes one descriptor and each rank up to four, and the usual soft limit is 1,024.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        app = make_app(self.cluster, api_key=self._settings.api_key)
        app.middlewares.append(self._count)
        app.on_response_prepare.append(self._hang_up)
        app.add_routes(self._operations.routes())
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
        duties = self._membership, self._operations.workers, self._operations.history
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
            self.cluster.dispatcher.end_all("This router is shutting down.")
            await runner.cleanup()
            self.cluster.stop()
            if self._tracing:
                self._tracing.close()

    @web.middleware
    async def _count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not request.path.startswith("/v1/") or request.method != "POST":
            return await handler(request)
        if self._operations.draining:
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
        if self._operations.draining:
            response.force_close()
            response.headers["Connection"] = "close"  # aiohttp has chosen its own by now

    async def until_ready(self) -> None:
        """Waits until every rank that it was given takes work."""
        await self._until_pooled(len(self._settings.ranks))

    async def _catch_up(self) -> None:
        """A worker that has been restarted meets the others' ranks before it takes a connection."""
        if addresses := in_flight_of(await self._operations.workers.gather("ranks")):
            self._membership.register(addresses)
            with suppress(TimeoutError):  # one of them may be draining, or die just now
                await asyncio.wait_for(self._until_pooled(len(addresses)), self._settings.dispatch.rank_timeout)

    async def _until_pooled(self, count: int) -> None:
        ready, fleet = asyncio.Event(), self.cluster.dispatcher.fleet

        def check() -> None:
            if sum(len(pool) for pools in fleet.pools.values() for pool in pools) >= count:
                ready.set()

        self.cluster.on_change = check
        try:
            await ready.wait()
        finally:
            self.cluster.on_change = lambda: None

    async def drain(self) -> None:
        """Fails /ready, and waits until the open requests are answered or the grace period is over."""
        self._operations.draining = True
        log.info("draining %d open requests", self._open)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), self._settings.grace_period)
