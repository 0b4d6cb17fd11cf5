"""A router's process, from its first poll to its last stream."""

import asyncio
import gc
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from adapter.auth import Keys
from router.api.access import Access
from router.api.app import make_app
from router.api.drain import Drain
from router.api.jobs import JOBS
from router.api.operator.loras import LoraRoutes
from router.api.operator.ranks import RankRoutes
from router.api.operator.watching import WatchRoutes
from router.front_door.door import FrontDoor
from router.observe.history import History
from router.observe.metrics_page import MetricsPage
from router.observe.request_log import RequestLog
from router.observe.snapshots import Snapshots
from router.ranks.discovery import Discovery
from router.runtime import RouterRuntime
from router.settings import RouterSettings
from router.tenants.keyring import Keyring
from router.watched_files import WatchedFiles
from router.workers import WorkerChannel, Workers, in_flight_of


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
        self._files = self._watch_files()
        self._history = History(self.runtime.dispatcher)
        snapshots = Snapshots(self.runtime.dispatcher, request_log, self._history, lambda: self._keyring.file)
        self._workers = Workers(channel, snapshots.take, self._discovery.register)
        self._drain = Drain()
        metrics_page = MetricsPage(self.runtime, self._workers, settings)
        self._operator_routes = [
            *WatchRoutes(self.runtime.dispatcher.registry, self._workers, metrics_page, self._drain).routes(),
            *RankRoutes(self.runtime, self._workers, settings, keys).routes(),
            *LoraRoutes(self.runtime).routes(),
        ]

    def _watch_files(self) -> list[WatchedFiles]:
        broken, files = self.runtime.dispatcher.metrics.broken_files, []
        if tenants := self._settings.tenants:
            files.append(WatchedFiles([tenants], self._keyring.load, broken.labels("tenants")))
        if tls := self._settings.http.tls:
            files.append(WatchedFiles(tls, self._door.load_certificate, broken.labels("tls")))
        return files

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        app = make_app(self.runtime, self._access, self._settings.http)
        self._drain.install(app)
        app.add_routes(self._operator_routes)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
        services = self._discovery, self._workers, self._history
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

    async def until_ready(self) -> None:
        """Waits until every rank in the settings is ready for work."""
        await self._until_ranks_ready(len(self._settings.ranks))

    async def _adopt_known_ranks(self) -> None:
        """A restarted worker connects to the ranks that the other workers know, before it accepts a connection."""
        if addresses := in_flight_of(await self._workers.gather("ranks")):
            self._discovery.register(addresses)
            with suppress(TimeoutError):  # a rank may be draining, or die just now
                await asyncio.wait_for(self._until_ranks_ready(len(addresses)), self._settings.dispatch.rank_timeout)

    async def _adopt_known_tenants(self) -> None:
        """A worker that restarts while their file is broken takes its last good version from the others."""
        if self._settings.tenants and not self._keyring.file:
            for snapshot in await self._workers.gather("tenants"):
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
        await self._drain.run(self._settings.grace_period)
