"""The JSON of a stored response or video. What a newer release wrote is refused, and left as it is."""

from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from router.errors import ApiError

T = TypeVar("T")

encode = msgspec.json.encode


class _Versioned(Struct):
    version: int


def decode(chunk: bytes | Raw, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(chunk, type=shape)
    except msgspec.ValidationError:
        raise _too_new() from None


def decode_versioned(chunk: bytes, shape: type[T], newest: int) -> T:
    if decode(chunk, _Versioned).version > newest:
        raise _too_new()
    return decode(chunk, shape)


def _too_new() -> ApiError:
    return ApiError(503, "A newer Baton stored this, and this router can't read it.", code="newer_format")
