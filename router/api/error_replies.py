"""Turns what a handler raises into an error reply, and logs it."""

import logging
from difflib import get_close_matches

import orjson
from aiohttp import web

from router.api.access import CALLER
from router.api.anthropic_errors import error_fields, is_anthropic
from router.api.client import origin_of
from router.errors import ApiError, router_fault

log = logging.getLogger("baton.router")


def error_reply(request: web.Request, error: ApiError) -> web.Response:
    """In the shape of the API that the client speaks."""
    if not is_anthropic(request):
        return error.response()
    return error.response(orjson.dumps(error_fields(error) | {"request_id": origin_of(request).id}))


def refusal_reply(request: web.Request, error: ApiError) -> web.Response:
    # A client with no key could flood the log.
    if request.method == "POST" and request.path.startswith("/v1/") and CALLER in request:
        level = logging.WARNING if error.status == 429 or error.status >= 500 else logging.INFO
        # The error's message stays out of the log: it may quote the client's prompt.
        fields = {"status": error.status, "code": error.code, "tenant": request[CALLER].tenant.name}
        extra = {"request_id": origin_of(request).id, "fields": fields}
        log.log(level, "answered %d%s", error.status, f" ({error.code})" if error.code else "", extra=extra)
    return error_reply(request, error)


def http_error_reply(request: web.Request, error: web.HTTPError) -> web.Response:
    if isinstance(error, web.HTTPMethodNotAllowed):
        allowed = error.headers["Allow"]
        response = error_reply(request, ApiError(405, f"{request.path} takes {allowed}, not {request.method}."))
        response.headers["Allow"] = allowed
        return response
    if request.match_info.http_exception is error:
        return error_reply(request, ApiError(404, f"There is no route {request.path}. {_nearest_route(request)}"))
    return error_reply(request, ApiError(error.status, error.text or error.reason))


def _nearest_route(request: web.Request) -> str:
    path, served = request.path[:100], {resource.canonical for resource in request.app.router.resources()}
    if f"/v1{path}" in served:
        return f"It is /v1{path}: an OpenAI client's base URL ends in /v1."
    if path.startswith("/v1/v1/"):
        return f"The base URL has a /v1 too many: this client adds its own, to make {path.removeprefix('/v1')}."
    return f"The nearest is {get_close_matches(path, served, 1, 0)[0]}, and /openapi.json lists them all."


def unexpected(error: Exception, http: web.Request) -> ApiError:
    log.error("A request failed in the router", exc_info=error, extra={"request_id": origin_of(http).id})
    return router_fault()
