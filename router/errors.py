"""Errors in OpenAI's shape."""

import orjson
from aiohttp import web

from router.request import Outcome

_STATUSES = {Outcome.INVALID: 400, Outcome.OVERLOADED: 429, Outcome.NO_ROUTE: 503}
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_MESSAGE_LENGTH = 2000  # a message may quote what the client sent


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, retry_after: int = 1
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.retry_after = retry_after  # seconds; sent with a 429 or a 503

    @property
    def text(self) -> str:
        """The message, fit to send."""
        # Paths and headers that are not UTF-8 reach us as lone surrogates, which JSON can't carry.
        return self.message[:_MESSAGE_LENGTH].encode(errors="replace").decode()

    def fields(self) -> dict[str, object]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"message": self.text, "type": kind, "param": self.param, "code": self.code}

    def body(self) -> bytes:
        return orjson.dumps({"error": self.fields()})

    def response(self, body: bytes | None = None) -> web.Response:
        """`body` is the same error in another API's shape."""
        response = web.Response(status=self.status, body=body or self.body(), content_type="application/json")
        if self.status in (429, 503):
            response.headers["Retry-After"] = str(self.retry_after)
        elif self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


def invalid(param: str, problem: str, code: str | None = None) -> ApiError:
    """A 400 whose message starts with the field's name."""
    return ApiError(400, f"`{param}` {problem}", param, code)


def failure(outcome: Outcome, message: str) -> ApiError:
    """The error for a request that the gateway refused or could not finish."""
    return ApiError(_STATUSES.get(outcome, 500), message or f"The request ended as {outcome}.", code=outcome.value)


def router_fault() -> ApiError:
    """For an exception that the router did not expect, and has logged."""
    return ApiError(500, "The router failed on this request. Its log has the cause.")
