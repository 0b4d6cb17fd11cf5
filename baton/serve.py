"""`baton serve`: an engine in this process, and a router in a child."""

import json
import shlex

from baton.lifetime import Lifetime, first_of, run
from baton.listening import url_of
from baton.node import fetch, running
from baton.options.access import Access
from baton.options.routing import RouterOptions
from baton.signals import RouterBoot
from node.child import Child, describe_exit
from node.engine import Engine
from node.listeners import bind
from node.settings import NodeSettings, StartupError
from node.signals import Ready, Stop


def run_serve(settings: NodeSettings, metrics_port: int, routing: RouterOptions, access: Access) -> None:
    listener = bind(access.host, routing.port, "--port")  # before a download, which may take long
    checkpoint = fetch(settings)
    url = url_of(listener)

    async def main(lifetime: Lifetime) -> None:
        engine = Engine(settings, checkpoint)
        with listener:
            router = Child[Ready]("baton.router", Ready, [listener.fileno()])
            router_settings = routing.settings(tuple(engine.addresses), access, rank_metrics=True)
            router.send(RouterBoot(router_settings, access.logs, listener.fileno()))

        async def watch_router() -> None:
            if await router.receive():
                print(_welcome(url, engine.model_name, checkpoint.draws, bool(access.api_key)), flush=True)
            raise StartupError(f"The router died ({describe_exit(await router.exit_code())}).")

        try:
            async with running(engine, access.host, metrics_port):
                try:
                    await first_of(lifetime.until_terminated(), watch_router())
                    router.terminate()  # it drains while the ranks still take its queue
                    await router.exit_code()
                finally:
                    await router.stop(Stop())
        finally:
            router.kill()

    run(main)


def _welcome(url: str, model: str, draws: bool, guarded: bool) -> str:
    body: dict[str, object]
    if draws:
        path, body = "images/generations", {"prompt": "a lighthouse at dawn", "response_format": "url"}
    else:
        path, body = "chat/completions", {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' * guarded
    request = shlex.quote(json.dumps({"model": model, **body}))
    return (
        f"\nBaton is serving {model} at {url}. Try:\n\n"
        f"  curl {url}/v1/{path} -H 'Content-Type: application/json'{key} \\\n    -d {request}\n"
    )
