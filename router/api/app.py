"""The APIs' routes, and what every reply has in common."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from router.api import retrieval
from router.api.access import Access
from router.api.anthropic import routes as anthropic
from router.api.anthropic_errors import is_anthropic
from router.api.backend import BACKEND, Backend
from router.api.client import origin_of
from router.api.error_replies import error_reply, http_error_reply, refusal_reply, unexpected
from router.api.jobs import JOBS, Jobs
from router.api.openai import routes as openai
from router.api.responses import routes as responses
from router.api.responses.background import ResponseJob
from router.api.videos import routes as videos
from router.api.videos.job import VideoJob
from router.errors import ApiError, failure
from router.front_door.cors import Cors
from router.gateway import Gateway
from router.request import Refusal
from router.settings import HttpSettings


def make_app(gateway: Gateway, access: Access, settings: HttpSettings) -> web.Application:
    """Run the app behind the `FrontDoor`, and with `handler_cancellation=True`: that is how a handler learns that its
    client has left.
    """
    cors = Cors(settings.cors_origins)
    app = web.Application(middlewares=[_guard(access, cors)])
    app[BACKEND] = Backend(gateway, settings)
    app.on_response_prepare.extend([_add_request_id, access.add_headers, cors.add_headers])
    app[JOBS] = jobs = Jobs(app[BACKEND], access, [ResponseJob, VideoJob])
    app.on_startup.append(jobs.open)
    app.on_cleanup.extend([jobs.close, _close])
    app.add_routes([*openai.ROUTES, *responses.ROUTES, *videos.ROUTES, *anthropic.ROUTES, *retrieval.ROUTES])
    return app


def _guard(access: Access, cors: Cors) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            access.identify(request)
            if (preflight := cors.preflight(request)) is not None:
                return preflight
            with access.admitted(request):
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
            return error_reply(request, ApiError(400, "The body is cut short, or not in its stated Content-Encoding."))
        except Exception as error:
            return error_reply(request, unexpected(error, request))

    return guard


async def _add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.setdefault("x-request-id", origin_of(request).id)
    if is_anthropic(request):
        response.headers["request-id"] = origin_of(request).id


async def _close(app: web.Application) -> None:
    await app[BACKEND].close()
