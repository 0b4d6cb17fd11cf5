"""Multipart forms, read into memory within the limits."""

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from router import limits
from router.errors import ApiError, invalid
from router.front_door.bodies import Upload

_FIELD_BYTES = 4 * limits.IMAGE_PROMPT_LENGTH
_FILE_ALIASES = {"mask_image": "mask"}


async def read_form(
    request: web.Request, upload: Upload, files: tuple[str, ...]
) -> tuple[dict[str, str], dict[str, bytes]]:
    """Returns the text fields, and the parts that `files` names."""
    if request.content_type != "multipart/form-data":
        raise ApiError(400, "Send multipart/form-data, with the picture as the file `image`.", "image")
    try:
        async with upload.arriving():
            parts = await _parts(request, upload)
    except (ValueError, RuntimeError, AssertionError, LookupError, HttpProcessingError):  # aiohttp raises each
        raise ApiError(400, "The body is not valid multipart/form-data.") from None

    fields, uploads = {}, {}
    for name, data in parts:
        if name in uploads:
            raise invalid(name, "was sent more than once. Send one.")
        if name in files:
            uploads[name] = data
        elif len(data) > _FIELD_BYTES:
            raise invalid(name, f"has {len(data)} bytes, and the limit is {_FIELD_BYTES}.")
        elif data:  # a form has no null, so an empty field is an absent one
            try:
                fields[name] = data.decode("utf-8-sig")
            except UnicodeDecodeError:
                raise invalid(name, "is not UTF-8 text.") from None
    return fields, uploads


async def _parts(request: web.Request, upload: Upload) -> list[tuple[str, bytes]]:
    parts: list[tuple[str, bytes]] = []
    async for part in await request.multipart():
        if not isinstance(part, BodyPartReader) or len(parts) == limits.FORM_PARTS:
            raise ApiError(400, f"The form must have at most {limits.FORM_PARTS} parts, and none nested.")
        chunks = []
        while not part.at_eof():
            chunks.append(await part.read_chunk(256 * 1024))
            upload.count()
        name = (part.name or "")[:64].encode(errors="replace").decode()
        name = name.removesuffix("[]")
        parts.append((name if part.filename is None else _FILE_ALIASES.get(name, name), b"".join(chunks)))
    return parts
