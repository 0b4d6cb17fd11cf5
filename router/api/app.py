"""The OpenAI-compatible routes, and what every reply has in common."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from router import limits
from router.api.access import has_key, needs_key
from router.api.backend import BACKEND, Backend
from router.api.error_replies import http_error_reply, refusal_reply, unexpected
from router.api.openai import chat, completions, embeddings, images, models, tokens
from router.api.origin import origin_of
from router.errors import ApiError, failure
from router.gateway import Gateway
from router.request import Refusal


def make_app(gateway: Gateway, *, api_key: str | None, keep_alive: float = 10.0) -> web.Application:
    """Run the app with `handler_cancellation=True`: that is how a handler learns that its client has left.

    A stream that has been silent for `keep_alive` seconds gets an SSE comment.
    """
    app = web.Application(middlewares=[_guard(api_key)], client_max_size=limits.BODY_BYTES)
    app[BACKEND] = Backend(gateway, keep_alive)
    app.on_response_prepare.append(_add_request_id)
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
            return refusal_reply(request, error)
        except Refusal as refusal:
            return refusal_reply(request, failure(refusal.outcome, str(refusal)))
        except web.HTTPError as error:
            return http_error_reply(request, error)
        except web.HTTPException:
            raise  # a redirect
        except (web.RequestPayloadError, ConnectionError):
            return ApiError(400, "The body is cut short, or not in its stated Content-Encoding.").response()
        except Exception as error:
            return unexpected(error, request).response()

    return guard


async def _add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.setdefault("x-request-id", origin_of(request).id)


async def _close(app: web.Application) -> None:
    app[BACKEND].close()
