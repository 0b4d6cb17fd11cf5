"""/v1/images/generations and /v1/images/edits, and the files that their URLs name."""

import re

from aiohttp import web

from adapter.card import ImageCard
from router import limits
from router.api.access import CALLER, no_key, tenant_of
from router.api.backend import BACKEND
from router.api.body import check_fields, read_body
from router.api.client import client_of
from router.api.form import read_form
from router.api.image_links import is_signed
from router.api.openai import image_files
from router.api.openai.image_body import ImageBody
from router.api.openai.image_generation import ImageGeneration
from router.api.openapi import takes
from router.errors import ApiError, invalid

_KEY = re.compile(r"[!-~]{1,512}")


@takes(ImageBody)
async def generate(http: web.Request) -> web.StreamResponse:
    backend = http.app[BACKEND]
    body, client = await read_body(http, ImageBody), client_of(http)
    model = backend.find(client, body.model, "image")
    assert isinstance(model.card, ImageCard)
    generation = ImageGeneration(http, model, body, body.works(model.card, backend.settings.images, {}))
    return await (generation.stream("image_generation") if body.stream else generation.reply())


@takes(ImageBody, "multipart/form-data")
async def edit(http: web.Request) -> web.StreamResponse:
    backend = http.app[BACKEND]
    with backend.bodies.upload(http, tenant_of(http).name, limits.UPLOAD_BYTES) as upload:
        fields, uploads = await read_form(http, upload, files=("image", "mask"))
        body, client = check_fields(fields, ImageBody), client_of(http)
        if "image" not in uploads:
            raise invalid("image", "is required.", "missing_required_parameter")
        model = backend.find(client, body.model, "image")
        assert isinstance(model.card, ImageCard)
        backend.check_room(client, model, body.priority)
        works = await backend.image_pool.admit(client, body.works, model.card, backend.settings.images, uploads)
    generation = ImageGeneration(http, model, body, works)
    uploads.clear()  # the files can be far larger than their pixels, and denoising takes a while
    return await (generation.stream("image_edit") if body.stream else generation.reply())


async def fetch(http: web.Request) -> web.Response:
    key = http.match_info["key"]
    if CALLER not in http and not is_signed(key, http.query, http.app[BACKEND].settings.link_key):
        raise no_key()
    file = await http.app[BACKEND].gateway.fetch_image(key) if _KEY.fullmatch(key) else None
    if file is None:
        raise ApiError(404, "There is no such image, or it has expired.", code="image_not_found")
    return web.Response(body=file, content_type=image_files.media_type(file))
