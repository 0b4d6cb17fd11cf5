"""`baton router`, and the router process of `baton serve`."""

import asyncio
import socket

from baton.lifetime import Lifetime, first_of, run
from baton.listening import url_of
from baton.signals import RouterBoot
from node.child import Channel, join_parent
from node.listeners import bind
from node.logs import start_logging
from node.signals import Ready
from router.server import Router
from router.settings import RouterSettings


def run_router(settings: RouterSettings, host: str, port: int) -> None:
    async def main(lifetime: Lifetime) -> None:
        listener, router = bind(host, port, "--port"), Router(settings)
        async with router.serving(listener):
            print(f"The router is at {url_of(listener)}. /ready answers 200 once ranks are up.", flush=True)
            await lifetime.until_terminated()
            await router.drain()

    run(main)


async def _run_as_child(lifetime: Lifetime) -> None:
    parent: Channel[RouterBoot] = join_parent(RouterBoot)
    if (boot := parent.receive()) is None:
        return
    start_logging(boot.logs, "router")
    dismissed = asyncio.Event()
    asyncio.get_running_loop().add_reader(parent.fileno(), dismissed.set)  # by any word, or by the parent's death
    router = Router(boot.settings)

    async def live() -> None:
        await router.until_ready()
        parent.send(Ready(""))
        await lifetime.until_terminated()
        await router.drain()

    async with router.serving(socket.socket(fileno=boot.listener)):
        await first_of(live(), dismissed.wait())
        asyncio.get_running_loop().remove_reader(parent.fileno())


if __name__ == "__main__":
    run(_run_as_child)
