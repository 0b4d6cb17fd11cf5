"""Who may call which route."""

import hmac

from aiohttp import web

_OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})
# Nodes may register with the cluster secret instead, and the status page's 401 is a page that asks for the key.
_CHECKED_BY_HANDLER = frozenset({("POST", "/ranks"), ("GET", "/")})


def needs_key(request: web.Request) -> bool:
    return request.path not in _OPEN_PATHS and (request.method, request.path) not in _CHECKED_BY_HANDLER


def has_key(request: web.Request, api_key: str | None) -> bool:
    """Whether the request bears this key. With no key set, every request does."""
    if api_key is None:
        return True
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    same = hmac.compare_digest(given.strip().encode(errors="surrogateescape"), api_key.encode(errors="surrogateescape"))
    return same and scheme.lower() == "bearer"
