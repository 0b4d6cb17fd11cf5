"""What follows an HTTP request into replies, logs and traces."""

import re
import secrets

from aiohttp import web

from router.request import Origin

_SANE_ID = re.compile(r"[!-~]{1,128}")
_ORIGIN = web.RequestKey("origin", Origin)


def origin_of(http: web.Request) -> Origin:
    if _ORIGIN not in http:
        given = http.headers.get("x-request-id", "")
        trace = {name: http.headers[name] for name in ("traceparent", "tracestate") if name in http.headers}
        http[_ORIGIN] = Origin(given if _SANE_ID.fullmatch(given) else secrets.token_hex(12), trace)
    return http[_ORIGIN]
