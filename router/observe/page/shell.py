"""The page itself: one document with no data in it, which fetches nothing but this router's JSON."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from aiohttp import web

# They make one module, in this order.
_SCRIPTS = "dom", "api", "ranks", "plots", "requests", "pictures", "replies", "playground", "main"


@cache
def _build() -> tuple[bytes, dict[str, str]]:
    """Style and script are inline, since a browser can't send the key for a file that a page links to."""

    def read(name: str) -> str:
        return files(__package__).joinpath(name).read_text("utf-8")

    def digest(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    style, script = read("page.css"), "\n".join(read(f"{name}.js") for name in _SCRIPTS)
    page = read("page.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; script-src {digest(script)}; style-src {digest(style)}; connect-src 'self'; "
        "img-src data:; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
    return page.encode(), {
        "Content-Type": "text/html; charset=utf-8",
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }


def shell(*, admitted: bool) -> web.Response:
    """Without the API key the status is 401, but a browser still shows the page. The page then asks for the key."""
    page, headers = _build()
    if admitted:
        return web.Response(body=page, headers=headers)
    return web.Response(status=401, body=page, headers=headers | {"WWW-Authenticate": "Bearer"})
