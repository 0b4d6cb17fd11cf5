"""The gateway requests of one HTTP request. However the handler ends, none of them outlives it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from adapter.results import Result
from router.gateway import Gateway
from router.request import End, Outcome, Request


@contextmanager
def submitted(gateway: Gateway, requests: list[Request]) -> Iterator[None]:
    """Submits the requests, and on exit cancels those still running, including any appended to the list since."""
    gateway.submit(tuple(requests))
    try:
        yield
    finally:
        for request in requests:
            gateway.close(request, Outcome.CANCELLED)
            request.deliver = _discard  # break the reference cycle, which would keep pixels until a full GC


def _discard(result: Result | End) -> None:
    pass


def route_header(requests: Iterable[Request]) -> dict[str, str]:
    """The route of the first request that has one."""
    for request in requests:
        if request.route:
            return {"x-baton-route": ",".join(map("=".join, request.route.items()))}
    return {}
