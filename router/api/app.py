"""The OpenAI-compatible routes, and what every reply has in common."""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from router import limits
from router.api.access import has_key, needs_key
from router.api.backend import BACKEND, Backend
from router.api.openai import chat, completions, embeddings, images, models, tokens
from router.api.origin import origin_of
from router.errors import ApiError, failure, unexpected
from router.gateway import Gateway
from router.request import Refusal

log = logging.getLogger("baton.router")


def make_app(gateway: Gateway, *, api_key: str | None, keep_alive: float = 10.0) -> web.Application:
    """Run it with `handler_cancellation=True`: that is how a handler learns that its client has left.

    A stream that has been silent for `keep_alive` seconds gets a comment.
    """
    app = web.Application(middlewares=[_guard(api_key)], client_max_size=limits.BODY_BYTES)
    app[BACKEND] = Backend(gateway, keep_alive)
    app.on_response_prepare.append(_stamp)
    app.on_cleanup.append(_close)
    app.add_routes(
        [
            web.post("/v1/completions", completions.complete),
            web.post("/v1/chat/completions", chat.complete),
            web.post("/v1/embeddings", embeddings.embed),
            web.post("/v1/images/generations", images.generate),
            web.post("/v1/images/edits", images.edit),
            web.get(images.FILES + "{key}", images.fetch),
            web.get("/v1/models", models.list_all),
            web.get("/v1/models/{name:.+}", models.retrieve),
            web.post("/tokenize", tokens.tokenize),
            web.post("/detokenize", tokens.detokenize),
        ]
    )
    return app


def _guard(api_key: str | None) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if needs_key(request) and not has_key(request, api_key):
                raise ApiError(401, "Send this server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")
            return await handler(request)
        except ApiError as error:
            return _turn_away(request, error)
        except Refusal as refusal:
            return _turn_away(request, failure(refusal.outcome, str(refusal)))
        except web.HTTPError as error:
            return _reshape(request, error)
        except web.HTTPException:
            raise  # a redirect
        except (web.RequestPayloadError, ConnectionError):
            return ApiError(400, "The body is cut short, or not in its stated Content-Encoding.").response()
        except Exception as error:
            return unexpected(error, request).response()

    return guard


def _turn_away(request: web.Request, error: ApiError) -> web.Response:
    if request.method == "POST" and request.path.startswith("/v1/"):
        level = logging.WARNING if error.status == 429 or error.status >= 500 else logging.INFO
        # Not its message, which may quote the client.
        extra = {"request_id": origin_of(request).id, "fields": {"status": error.status, "code": error.code}}
        log.log(level, "answered %d%s", error.status, f" ({error.code})" if error.code else "", extra=extra)
    return error.response()


def _reshape(request: web.Request, error: web.HTTPError) -> web.Response:
    if isinstance(error, web.HTTPMethodNotAllowed):
        allowed = error.headers["Allow"]
        response = ApiError(405, f"{request.path} takes {allowed}, not {request.method}.").response()
        response.headers["Allow"] = allowed
        return response
    if request.match_info.http_exception is error:
        return ApiError(404, f"There is no route {request.path}. An OpenAI client's base URL ends in /v1.").response()
    return ApiError(error.status, error.text or error.reason).response()


async def _stamp(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.setdefault("x-request-id", origin_of(request).id)


async def _close(app: web.Application) -> None:
    app[BACKEND].close()
