"""/v1/videos, and the routes of a stored video."""

from typing import Literal

from aiohttp import web
from msgspec import Struct

from adapter.card import ImageCard
from router import limits
from router.api.access import stop_counting, tenant_of
from router.api.backend import BACKEND
from router.api.body import check_fields, check_part, json_reply, read_body
from router.api.client import client_of
from router.api.form import read_form
from router.api.jobs import JOBS
from router.api.listing import ListQuery, list_page
from router.api.openai.diffusion_body import require
from router.api.openapi import takes
from router.api.pictures import urls
from router.api.videos.body import REFERENCE, VideoBody
from router.api.videos.content import send_file, send_still
from router.api.videos.job import VideoJob
from router.api.videos.record import ID, ID_PREFIX, StoredVideo, new_video_id, not_found, read_video
from router.errors import ApiError, invalid
from router.store.entries import Key

_FORM = "multipart/form-data"
_REFERENCE_URL = f"{REFERENCE}[image_url]"  # as the openai client flattens an object into a form


class ContentQuery(Struct):
    variant: Literal["video", "thumbnail", "spritesheet"] = "video"


@takes(VideoBody, "application/json", _FORM)
async def create(http: web.Request) -> web.Response:
    if http.content_type != _FORM:
        return await _start(http, await read_body(http, VideoBody), None)
    with http.app[BACKEND].bodies.upload(http, tenant_of(http).name, limits.UPLOAD_BYTES) as upload:
        fields, files = await read_form(http, upload, files=(REFERENCE, _REFERENCE_URL))
        if url := files.get(_REFERENCE_URL):
            fields[REFERENCE] = url.decode(errors="replace")
        # A browser sends an empty part for a file that was not chosen.
        return await _start(http, check_fields(fields, VideoBody), files.get(REFERENCE) or None)


async def _start(http: web.Request, body: VideoBody, file: bytes | None) -> web.Response:
    backend, client = http.app[BACKEND], client_of(http)
    model = backend.find(client, body.model, "video")
    assert isinstance(model.card, ImageCard)
    backend.check_room(client, model, body.priority)
    if (part := body.reference) or file:
        require(model.card, "image", REFERENCE)
    if part and urls.is_data(part):
        file = await backend.image_pool.admit(client, urls.read_data, part)
    elif part:
        file = await urls.fetch(part, backend.settings.picture_hosts)
    work = await backend.image_pool.admit(client, body.work, model.card, backend.settings, file)
    job = VideoJob(backend, Key(client.tenant.name, new_video_id()))
    video = await job.start(http.app[JOBS], client, model, work, body.priority)
    stop_counting(http)  # the job has taken its place
    return json_reply(video.describe())


async def retrieve(http: web.Request) -> web.Response:
    return json_reply((await _read(http)).describe())


async def list_all(http: web.Request) -> web.Response:
    store, tenant, query = http.app[BACKEND].store, tenant_of(http).name, check_part(dict(http.query), ListQuery, "")
    if query.after and not ID.fullmatch(query.after):
        raise invalid("after", "is not the id of a video.")
    above, below = ID_PREFIX, f"{ID_PREFIX}~"
    videos: list[StoredVideo] = []
    after, descending = query.after, query.order == "desc"
    while len(videos) <= query.limit:  # an id may be gone by the time that it is read
        bounds = (above, after or below) if descending else (after or above, below)
        if not (ids := await store.ids(tenant, *bounds, descending, query.limit + 1 - len(videos))):
            break
        videos += [video for id in ids if (video := await read_video(store, Key(tenant, id)))]
        after = ids[-1]
    data = [video.describe() for video in videos[: query.limit]]
    return json_reply(list_page(data, has_more=len(videos) > query.limit))


async def delete(http: web.Request) -> web.Response:
    """A job that is running stops when it next renews its lease."""
    key = _key_of(http)
    if not ID.fullmatch(key.id) or not await http.app[BACKEND].store.delete(key):
        raise not_found(key.id)
    return json_reply({"id": key.id, "object": "video.deleted", "deleted": True})


async def download(http: web.Request) -> web.StreamResponse:
    variant, state = check_part(dict(http.query), ContentQuery, "").variant, (await _read(http)).state
    if state.status != "completed":
        cause = f"has failed: {state.error['message']}" if state.error else f"is {state.progress}% done. Poll it."
        raise ApiError(400, f"The video has no content, since it {cause}", code="video_not_ready")
    if variant == "video":
        return await send_file(http, _key_of(http), state)
    return await send_still(http, _key_of(http), variant)


def _key_of(http: web.Request) -> Key:
    return Key(tenant_of(http).name, http.match_info["id"])


async def _read(http: web.Request) -> StoredVideo:
    if (video := await read_video(http.app[BACKEND].store, key := _key_of(http))) is None:
        raise not_found(key.id)
    return video


ROUTES = [
    web.post("/v1/videos", create),
    web.get("/v1/videos", list_all),
    web.get("/v1/videos/{id}", retrieve),
    web.delete("/v1/videos/{id}", delete),
    web.get("/v1/videos/{id}/content", download),
]
