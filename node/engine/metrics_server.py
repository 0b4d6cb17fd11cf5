"""A node's HTTP port: probes, and the metrics of its engine and all its ranks."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

import zmq
from aiohttp import web

from adapter.client import RankClient
from adapter.messages import GetMetrics
from metrics.exposition import CONTENT_TYPE, join, render
from node.engine.engine import Engine

ANSWER_SECONDS = 2.0


@asynccontextmanager
async def serving(engine: Engine, listener: socket.socket) -> AsyncIterator[None]:
    async def health(request: web.Request) -> web.Response:
        """Depends on no peer, so that one node's fault never restarts another."""
        failing = [rank.name for rank in engine.ranks if rank.failing]
        return web.json_response({"failing": failing}, status=503 if failing else 200)

    async def ready(request: web.Request) -> web.Response:
        up = all(rank.up for rank in engine.ranks) and not engine.draining
        states = {rank.boot.rank_id: "ready" if rank.up else rank.status for rank in engine.ranks}
        return web.json_response({"draining": engine.draining, "ranks": states}, status=200 if up else 503)

    async def page_of(address: str) -> str:
        with closing(RankClient(context, address, engine.keys, queue=True)) as client:
            try:
                return str((await client.call(GetMetrics, ANSWER_SECONDS)).result)
            except TimeoutError:
                return ""

    async def metrics(request: web.Request) -> web.Response:
        addresses = [address for address, rank in zip(engine.addresses, engine.ranks, strict=True) if rank.up]
        page = join([render(engine.metrics.registry), *await asyncio.gather(*map(page_of, addresses))])
        return web.Response(body=page.encode(), headers={"Content-Type": CONTENT_TYPE})

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/ready", ready), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    with zmq.Context() as context:
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield
        finally:
            await runner.cleanup()
