"""`baton serve`: an engine in this process, and a router in a child, or in several."""

import json
import shlex
import time

from baton.commands.node import fetch, running
from baton.options.access import Access
from baton.options.clients import ClientOptions
from baton.options.routing import RouterOptions
from baton.process.lifetime import Lifetime, first_of, run
from baton.process.listening import url_of
from baton.process.routers import Routers
from node.engine.engine import Engine
from node.process.listeners import bind
from node.settings import NodeSettings
from node.weights.checkpoint import Checkpoint


def run_serve(
    settings: NodeSettings, metrics_port: int, routing: RouterOptions, access: Access, clients: ClientOptions
) -> None:
    listener = bind(access.host, routing.port, "--port")  # before a download, which may take long
    settings, checkpoint = fetch(settings)
    url = url_of(listener, tls=bool(clients.tls_cert))

    async def main(lifetime: Lifetime) -> None:
        engine = Engine(settings, checkpoint)
        router_settings = routing.settings(tuple(engine.addresses), access, clients, rank_metrics=True)
        routers = Routers(router_settings, access.logs, listener)
        routers.start(await_ranks=True)

        async def supervise_routers() -> None:
            await routers.until_ready()
            needs_key = bool(access.api_key or clients.tenants)
            print(_welcome(url, engine.model_name, checkpoint, needs_key), flush=True)
            await routers.supervise()

        try:
            async with running(engine, access.host, metrics_port):
                try:
                    await first_of(lifetime.until_terminated(), supervise_routers())
                    began = time.monotonic()
                    await routers.drain()  # before the ranks stop, so that queued requests can still run
                    if settings.rank.tiers and settings.rank.tiers.folder:
                        await engine.drain(time.monotonic() - began)  # they may have blocks to write
                finally:
                    await routers.stop()
        finally:
            routers.kill()

    run(main)


def _welcome(url: str, model: str, checkpoint: Checkpoint, needs_key: bool) -> str:
    body: dict[str, object]
    if checkpoint.is_diffusion and checkpoint.pipeline.makes_video:
        path, body = "videos", {"prompt": "waves break on a lighthouse", "seconds": 2}
    elif checkpoint.is_diffusion:
        path, body = "images/generations", {"prompt": "a lighthouse at dawn", "response_format": "url"}
    elif checkpoint.is_cross_encoder:
        path, body = "rerank", {"query": "Why is the sky blue?", "documents": ["Cats purr.", "Air scatters light."]}
    elif checkpoint.is_encoder:
        path, body = "embeddings", {"input": "Why is the sky blue?"}
    else:
        path, body = "chat/completions", {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' * needs_key
    request = shlex.quote(json.dumps({"model": model, **body}))
    return (
        f"\nBaton is serving {model} at {url}. Open that in a browser to watch it, or try:\n\n"
        f"  curl {url}/v1/{path} -H 'Content-Type: application/json'{key} \\\n    -d {request}\n"
    )
