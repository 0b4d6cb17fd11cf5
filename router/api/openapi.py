"""/openapi.json, made from the app's own routes and the types of their bodies."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from adapter.version import VERSION

H = TypeVar("H", bound=Callable[..., Any])

_METHODS = frozenset({"GET", "POST", "PUT", "PATCH", "DELETE"})
_SECURITY = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_RESPONSES = {"200": {"description": "The reply"}, "default": {"description": "An error"}}
_bodies: dict[object, tuple[type, tuple[str, ...]]] = {}  # by handler


def takes(body: type, *content_types: str) -> Callable[[H], H]:
    """Names the type of a handler's body, which is JSON unless other types are named."""

    def note(handler: H) -> H:
        _bodies[handler] = body, content_types or ("application/json",)
        return handler

    return note


def describe(routes: Iterable[web.AbstractRoute]) -> bytes:
    """Takes some tens of milliseconds, so call it on a thread."""
    types = list(dict.fromkeys(body for body, _ in _bodies.values()))
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        if route.method not in _METHODS or route.resource is None:
            continue
        path, operation = route.resource.canonical, dict[str, Any](responses=_RESPONSES)
        if names := re.findall(r"\{(\w+)\}", path):
            parameter = {"in": "path", "required": True, "schema": {"type": "string"}}
            operation["parameters"] = [{"name": name, **parameter} for name in names]
        if taken := _bodies.get(getattr(route.handler, "__func__", route.handler)):
            body, content_types = taken
            content = {each: {"schema": references[types.index(body)]} for each in content_types}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(path, {})[route.method.lower()] = operation
    document = {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": VERSION},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _SECURITY},
        "security": [{}, *({name: []} for name in _SECURITY)],  # the empty one is for a router that has no keys
    }
    return msgspec.json.encode(document)
