"""The gateway requests of one HTTP request. However the handler ends, none of them outlives it."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from msgspec import structs

from adapter.results import Result, Token
from adapter.work import TextWork, Work
from router.api.client import Client
from router.gateway import Gateway
from router.request import End, Model, Outcome, Request
from router.tenants.quota import Quota

Deliver = Callable[[Result | End], None]

_CLOSED_PER_TURN = 32  # closing a whole batch at once would hold up every stream


def new_request(client: Client, id: str, model: Model, work: Work, deliver: Deliver, priority: int) -> Request:
    """Puts the request under its tenant's rules."""
    origin = client.origin
    if isinstance(work, TextWork):
        work = structs.replace(work, cache_salt=origin.tenant.salt(work.cache_salt), lora=model.lora)
    elif work.latents is None:  # decoding a preview needs no adapter
        work = structs.replace(work, lora=model.lora)
    if origin.tenant.tokens_per_minute:
        deliver = _counting(deliver, client.quota)
    return Request(id, model, work, deliver, origin.tenant.priority(priority), origin)


def _counting(deliver: Deliver, quota: Quota) -> Deliver:
    def count(result: Result | End) -> None:
        if isinstance(result, Token):
            quota.spend(1, time.monotonic())
        deliver(result)

    return count


@contextmanager
def submitted(client: Client, gateway: Gateway, requests: list[Request]) -> Iterator[None]:
    """Submits the requests, and on exit cancels those still running, including any appended to the list since."""
    quota, charged = client.quota, tuple(requests)
    tokens = sum(request.tokens for request in charged) if quota.tenant.tokens_per_minute else 0
    quota.check(tokens, time.monotonic())
    gateway.submit(charged)
    quota.spend(tokens, time.monotonic())
    try:
        yield
    finally:
        if tokens:  # what never reached a rank costs nothing
            quota.spend(-sum(request.tokens for request in charged if not request.route), time.monotonic())
        for request in requests:
            request.deliver = _discard  # break the reference cycle, which would keep pixels until a full GC
        cancel(gateway, list(requests))


def cancel(gateway: Gateway, requests: list[Request]) -> None:
    """Empties the list from its end, so that no waiting request takes the place of one that was running."""
    for _ in range(min(len(requests), _CLOSED_PER_TURN)):
        gateway.close(requests.pop(), Outcome.CANCELLED)
    if requests:
        asyncio.get_running_loop().call_soon(cancel, gateway, requests)


def _discard(result: Result | End) -> None:
    pass


def route_header(requests: Iterable[Request]) -> dict[str, str]:
    """The route of the first request that has one."""
    for request in requests:
        if request.route:
            return {"x-baton-route": ",".join(map("=".join, request.route.items()))}
    return {}
