"""Sends a finished video's files. A browser seeks by asking for ranges of bytes."""

from aiohttp import hdrs, web

from router.api.backend import BACKEND
from router.api.videos.record import PIECE_BYTES, Place, State, read_chunk
from router.errors import ApiError
from router.store.entries import Key

_STILLS = {"thumbnail": (Place.THUMBNAIL, "image/webp"), "spritesheet": (Place.SPRITESHEET, "image/jpeg")}
_PRIVATE = {hdrs.CACHE_CONTROL: "private"}


async def send_still(http: web.Request, key: Key, variant: str) -> web.Response:
    place, content_type = _STILLS[variant]
    file = await read_chunk(http.app[BACKEND].store, key, place)
    return web.Response(body=file, content_type=content_type, headers=_PRIVATE)


async def send_file(http: web.Request, key: Key, state: State) -> web.StreamResponse:
    """It holds one piece at a time, however slowly the client reads."""
    backend, asked, size = http.app[BACKEND], _range_of(http), state.file_bytes
    start, stop, _ = (asked or slice(None)).indices(size)
    if start >= stop:
        refusal = ApiError(416, f"The file has {size} bytes, and the range lies outside them.").response()
        refusal.headers[hdrs.CONTENT_RANGE] = f"bytes */{size}"
        return refusal
    reply = web.StreamResponse(status=206 if asked else 200, headers={hdrs.ACCEPT_RANGES: "bytes", **_PRIVATE})
    reply.content_type, reply.content_length = "video/mp4", stop - start
    reply.headers[hdrs.CONTENT_DISPOSITION] = f'inline; filename="{key.id}.mp4"'
    if asked:
        reply.headers[hdrs.CONTENT_RANGE] = f"bytes {start}-{stop - 1}/{size}"
    with backend.reads.holding(key.tenant, min(size, PIECE_BYTES)):
        await reply.prepare(http)
        try:
            while start < stop and http.method != hdrs.METH_HEAD:
                index, offset = divmod(start, PIECE_BYTES)
                piece = await read_chunk(backend.store, key, state.file_place + index)
                await reply.write(piece[offset : offset + stop - start])
                start += PIECE_BYTES - offset
        except (ApiError, ConnectionError):
            reply.force_close()  # too late for a status: the client sees that the body is short
    return reply


def _range_of(http: web.Request) -> slice | None:
    """HTTP lets a server ignore a range that it doesn't understand, such as several at once."""
    try:
        return http.http_range if hdrs.RANGE in http.headers else None
    except ValueError:
        return None
