"""The routes that tell how the router is doing: health, readiness, metrics and the status page."""

import asyncio
import re

import msgspec
from aiohttp import web

from adapter.version import VERSION
from metrics.exposition import CONTENT_TYPE
from router.api.access import CALLER, viewer_of
from router.api.body import json_reply
from router.api.drain import Drain
from router.api.openapi import describe
from router.errors import ApiError
from router.observe.metrics_page import MetricsPage
from router.observe.page.shell import shell
from router.observe.page.status import status
from router.ranks.registry import RankRegistry
from router.workers import Workers


class WatchRoutes:
    def __init__(self, registry: RankRegistry, workers: Workers, metrics: MetricsPage, drain: Drain) -> None:
        self._registry, self._workers, self._metrics, self._drain = registry, workers, metrics, drain
        self._openapi: asyncio.Future[bytes] | None = None

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self.page),
            web.get("/status", self.status),
            web.get("/health", self.health),
            web.get("/ready", self.ready),
            web.get("/version", self.version),
            web.get("/openapi.json", self.openapi),
            web.get("/metrics", self.metrics),
        ]

    async def page(self, request: web.Request) -> web.Response:
        return shell(admitted=CALLER in request)

    async def status(self, request: web.Request) -> web.Response:
        if not re.fullmatch(r"[0-9]{1,12}", since := request.query.get("since", "0")):
            raise ApiError(400, "`since` is the number of a slot.", "since")
        snapshots = await self._workers.gather("status", int(since))
        body = status(self._registry, snapshots, viewer_of(request), draining=self._drain.has_begun)
        return json_reply(msgspec.json.encode(body))

    async def health(self, request: web.Request) -> web.Response:
        return json_reply({"status": "ok"})

    async def ready(self, request: web.Request) -> web.Response:
        if self._drain.has_begun:
            raise ApiError(503, "This router is shutting down.")
        if not (models := [name for name in self._registry.models if self._registry.routable(name)]):
            raise ApiError(503, "No model has a whole route yet. /ranks shows each rank's state.")
        return json_reply({"status": "ready", "models": models})

    async def version(self, request: web.Request) -> web.Response:
        return json_reply({"version": VERSION})

    async def openapi(self, request: web.Request) -> web.Response:
        self._openapi = self._openapi or asyncio.create_task(asyncio.to_thread(describe, request.app.router.routes()))
        return web.Response(body=await asyncio.shield(self._openapi), content_type="application/json")

    async def metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=await self._metrics.scrape(), headers={"Content-Type": CONTENT_TYPE})
