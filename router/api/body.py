"""From a JSON body to a checked struct, and from a reply to JSON."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol, TypeVar

import msgspec
import orjson
from aiohttp import web

from router import limits
from router.api.access import tenant_of
from router.api.backend import BACKEND
from router.api.client import client_of
from router.errors import ApiError, invalid
from router.generate.client_json import load_json

_INLINE_BYTES = 16 * 1024  # parsing this much costs less than a hop to a thread
_LOCATION = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$\.?(.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


# Fields that other servers honour and Baton can't, each with the no-op values that are still accepted.
Unsupported = dict[str, tuple[object, ...]]


class Shape(Protocol):
    unsupported: ClassVar[Unsupported]


class Body(msgspec.Struct, kw_only=True):
    unsupported: ClassVar[Unsupported] = {}

    model: str | None = None


B = TypeVar("B", bound=Shape)
T = TypeVar("T")


async def read_body(request: web.Request, shape: type[B], *, pictures: bool = False) -> B:
    """Ignores Content-Type, since `curl -d` labels JSON as a form. A body that may have `pictures` may be larger."""
    backend, tenant = request.app[BACKEND], tenant_of(request)
    limit = backend.conversation_limit(tenant) if pictures else limits.BODY_BYTES
    with backend.bodies.upload(request, tenant.name, limit) as upload:
        raw = await upload.read()
        if len(raw) <= _INLINE_BYTES:
            return parse_body(raw, shape)
        client = client_of(request)
        return await backend.pool_for(client).admit(client, parse_body, raw, shape)


def parse_body(raw: bytes, shape: type[B]) -> B:
    try:
        fields = load_json(raw.decode(json.detect_encoding(raw)))
    except ValueError as error:
        raise ApiError(400, f"The body can't be read as JSON: {error}.", code="invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    return check_fields(fields, shape)


def check_fields(fields: dict[str, Any], shape: type[B]) -> B:
    """A null counts as absent. A string may stand for a number or a boolean, as from a form or a variable."""
    given = {name: _int_if_whole(value) for name, value in fields.items() if value is not None}
    for name in sorted(given.keys() & shape.unsupported.keys()):
        if given[name] not in shape.unsupported[name]:
            raise invalid(name, "is not supported. Leave it out.", "unsupported_parameter")
    return check_part(given, shape, "")


def check_part(fields: dict[str, Any], shape: type[T], path: str) -> T:
    """For an object at `path` in a body, whose shape depends on one of its own fields."""
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        return msgspec.convert(given, shape, strict=False)
    except msgspec.ValidationError as error:
        raise _explain(str(error), given, path) from None


@contextmanager
def fields_renamed(names: dict[str, str]) -> Iterator[None]:
    """The shared path's errors name fields as chat completions do. This gives them another API's names."""
    try:
        yield
    except ApiError as error:
        if param := error.param:
            for old, new in names.items():
                param = re.sub(rf"\b{re.escape(old)}\b", new, param)
            error.param, error.message = param, error.message.replace(f"`{error.param}`", f"`{param}`", 1)
        raise


def _int_if_whole(value: object) -> object:
    """Clients whose numbers are all floats write 16 as 16.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


def _explain(message: str, given: dict[str, Any], parent: str) -> ApiError:
    located = _LOCATION.fullmatch(message)
    assert located
    problem, path = located[1], (located[2] or "").replace("[...]", "")
    if missing := _MISSING.fullmatch(problem):
        return invalid(_joined(parent, path, missing[1]), "is required.", "missing_required_parameter")
    value = f"can't be {given[path]}" if isinstance(given.get(path), int | float) else "is not valid"
    return invalid(_joined(parent, path), f"{value}: {problem[0].lower()}{problem[1:]}.")


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def json_reply(value: object, headers: dict[str, str] | None = None) -> web.Response:
    """`value` may be bytes that a thread has already encoded as JSON."""
    body = value if isinstance(value, bytes) else orjson.dumps(value)
    return web.Response(body=body, content_type="application/json", headers=headers)
