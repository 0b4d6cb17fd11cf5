"""A router's process, from its first poll to its last stream."""

import asyncio
import gc
import logging
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from adapter.auth import Keys
from router.api.access import Access
from router.api.app import make_app
from router.api.jobs import JOBS
from router.api.lora_routes import LoraRoutes
from router.api.operator_routes import OperatorRoutes
from router.errors import ApiError
from router.front_door.door import FrontDoor
from router.observe.page.status import in_flight_of
from router.observe.request_log import RequestLog
from router.ranks.discovery import Discovery
from router.runtime import RouterRuntime
from router.settings import RouterSettings
from router.tenants.keyring import Keyring
from router.watched_files import WatchedFiles
from router.workers import WorkerChannel

log = logging.getLogger("baton.router")


class Router:
    def __init__(self, settings: RouterSettings, channel: WorkerChannel | None = None) -> None:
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
        metrics = self.runtime.dispatcher.metrics
        self._keyring = Keyring(settings.api_keys, settings.admin_key, has_file=bool(settings.tenants))
        self._door = FrontDoor(settings.http, metrics.dropped_connections)
        self._access = Access(self._keyring, self._door, metrics.limited)
        self._files = []
        if settings.tenants:
            self._files.append(
                WatchedFiles([settings.tenants], self._keyring.load, metrics.broken_files.labels("tenants"))
            )
        if settings.http.tls:
            self._files.append(
                WatchedFiles(settings.http.tls, self._door.load_certificate, metrics.broken_files.labels("tls"))
            )
        self._operator_routes = OperatorRoutes(
            self.runtime, self._discovery, request_log, settings, keys, self._keyring, channel
        )
        self._open = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        app = make_app(self.runtime, self._access, self._settings.http)
        app.middlewares.append(self._count_open)
        app.on_response_prepare.append(self._close_if_draining)
        app.add_routes([*self._operator_routes.routes(), *LoraRoutes(self.runtime).routes()])
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
        services = self._discovery, self._operator_routes.workers, self._operator_routes.history
        tasks = [asyncio.create_task(service.run()) for service in services]
        tasks += [asyncio.create_task(files.run()) for files in self._files]
        await runner.setup()
        try:
            await self._adopt_known_ranks()
            await self._adopt_known_tenants()
            assert runner.server
            tasks.append(self._door.open(listener, runner.server))
            sys.setswitchinterval(0.0005)  # how long the loop may wait for a thread that renders or tokenizes
            gc.freeze()
            gc.set_threshold(50_000)  # at the default, a collection interrupts every few requests
            yield
        finally:
            for task in tasks:
                task.cancel()
            await app[JOBS].close(app)
            self.runtime.dispatcher.end_all("This router is shutting down.")
            await runner.cleanup()
            self.runtime.stop()
            if self._tracing:
                self._tracing.close()

    @web.middleware
    async def _count_open(self, request: web.Request, handler: Handler) -> web.StreamResponse:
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

    async def _close_if_draining(self, request: web.Request, response: web.StreamResponse) -> None:
        """A kept-alive connection would bring each of the client's retries back to this draining router."""
        if self._operator_routes.draining:
            response.force_close()
            response.headers["Connection"] = "close"  # aiohttp has already set this header

    async def until_ready(self) -> None:
        """Waits until every rank in the settings is ready for work."""
        await self._until_ranks_ready(len(self._settings.ranks))

    async def _adopt_known_ranks(self) -> None:
        """A restarted worker connects to the ranks that the other workers know, before it accepts a connection."""
        if addresses := in_flight_of(await self._operator_routes.workers.gather("ranks")):
            self._discovery.register(addresses)
            with suppress(TimeoutError):  # a rank may be draining, or die just now
                await asyncio.wait_for(self._until_ranks_ready(len(addresses)), self._settings.dispatch.rank_timeout)

    async def _adopt_known_tenants(self) -> None:
        """A worker that restarts while their file is broken takes its last good version from the others."""
        if self._settings.tenants and not self._keyring.file:
            for snapshot in await self._operator_routes.workers.gather("tenants"):
                if snapshot.tenants:
                    self._keyring.load(snapshot.tenants)

    async def _until_ranks_ready(self, count: int) -> None:
        ready, registry = asyncio.Event(), self.runtime.dispatcher.registry

        def check() -> None:
            pools = [pool for pools in registry.pools.values() for pool in pools]
            if len({rank for pool in pools for rank in (*pool.ranks, *pool.encoders)}) >= count:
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
