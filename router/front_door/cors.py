"""Lets the pages of listed origins call the router from a browser."""

from collections.abc import Collection

from aiohttp import web

_EXPOSED = ", ".join(
    ["retry-after", "x-request-id", "x-baton-route", "x-baton-ignored-keywords", "x-baton-ignored-tools"]
    + ["accept-ranges", "content-range"]
    + [f"x-ratelimit-{field}-{limit}" for field in ("limit", "remaining", "reset") for limit in ("requests", "tokens")]
)


class Cors:
    def __init__(self, origins: Collection[str]) -> None:
        self._origins = origins

    def _allows(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and (origin in self._origins or "*" in self._origins)

    def preflight(self, request: web.Request) -> web.Response | None:
        """The answer, if this is a browser asking ahead for an allowed origin. It sends no key with that question."""
        if request.method != "OPTIONS" or not self._allows(request):
            return None
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {"Methods": "GET, POST, DELETE", "Headers": asked if asked.isascii() else ""}
        headers = {f"Access-Control-Allow-{name}": value for name, value in headers.items()}
        return web.Response(status=204, headers=headers | {"Access-Control-Max-Age": "7200"})

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers.add("Vary", "Origin")
        if self._allows(request):
            response.headers["Access-Control-Allow-Origin"] = "*" if "*" in self._origins else request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED
