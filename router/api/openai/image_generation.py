"""Runs the images of a request, and answers with a stream or with one reply."""

import asyncio
import base64
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import web

from adapter.card import ImageCard
from adapter.results import Picture, Preview, Result
from adapter.work import ImageWork
from router.api.backend import BACKEND
from router.api.body import json_reply
from router.api.client import client_of
from router.api.image_links import link_to
from router.api.openai import image_files
from router.api.openai.image_body import ImageBody
from router.api.sse import EventStream, named_event
from router.api.submission import new_request, route_header, submitted
from router.errors import failure
from router.ids import new_id
from router.request import End, Model, Outcome, Refusal, Request

_QUALITIES = {"auto": "medium", "standard": "medium", "hd": "high"}  # replies know fewer names than requests


@dataclass(frozen=True, slots=True)
class ImageResult:
    image: int  # the index among the request's `n` images
    preview: int | None  # the preview's index, if the result is from the extra request that decodes a preview
    result: Result | End


class ImageGeneration:
    def __init__(self, http: web.Request, model: Model, body: ImageBody, works: list[ImageWork]) -> None:
        self._http, self._client = http, client_of(http)
        self._backend = http.app[BACKEND]
        self._model = model
        self._body = body
        self._works = works
        self._id = f"img-{new_id()}"
        self._requests: list[Request] = []  # one for each image, then one for each preview
        self._settings = {
            "size": f"{works[0].width}x{works[0].height}",
            "quality": _QUALITIES.get(body.quality, body.quality),
            "background": "opaque",
            "output_format": body.output_format,
        }

    async def reply(self) -> web.Response:
        inbox: asyncio.Queue[ImageResult] = asyncio.Queue()
        finished: dict[int, Picture] = {}
        self._requests += [self._request(work, image, None, inbox.put_nowait) for image, work in enumerate(self._works)]
        with submitted(self._client, self._backend.gateway, self._requests):
            running = len(self._works)
            while running:
                item = await inbox.get()
                if isinstance(item.result, Picture):
                    finished[item.image] = item.result
                running -= _is_finished(item.result)

        data = []
        for image, picture in sorted(finished.items()):
            if self._body.response_format == "url":
                file = await self._backend.image_pool.run(self._client, self._file, picture)
                key = await self._backend.gateway.store_image(self._requests[image], file)
                entry = {"url": link_to(self._http, key, self._backend.settings.link_key)}
            else:
                entry = {"b64_json": await self._backend.image_pool.run(self._client, self._base64, picture)}
            data.append(entry | self._metadata(image, picture))
        reply = {"created": int(time.time()), "data": data, **self._settings, "usage": self._usage(len(data))}
        return json_reply(reply, route_header(self._requests))

    async def stream(self, prefix: str) -> web.StreamResponse:
        stream: EventStream[ImageResult] = self._backend.stream(self._http, partial(route_header, self._requests))
        self._requests += [self._request(work, image, None, stream.put) for image, work in enumerate(self._works)]
        return await stream.serve(partial(self._send_events, stream, prefix))

    async def _send_events(self, stream: EventStream[ImageResult], prefix: str) -> None:
        newest = [-1] * len(self._works)  # previews may be decoded out of order, or after the image itself
        with submitted(self._client, self._backend.gateway, self._requests):
            running = len(self._works)
            while running:
                item = await stream.next()
                image, result = item.image, item.result
                if isinstance(result, Preview):
                    self._decode_preview(image, result, stream.put)
                    await stream.send(b"")
                elif not isinstance(result, Picture):
                    running -= item.preview is None and _is_finished(result)
                elif item.preview is None:
                    newest[image] = self._body.partial_images
                    await stream.send(await self._event(f"{prefix}.completed", image, result, usage=self._usage(1)))
                elif item.preview > newest[image]:
                    newest[image] = item.preview
                    kind = f"{prefix}.partial_image"
                    await stream.send(await self._event(kind, image, result, partial_image_index=item.preview))

    def _request(self, work: ImageWork, image: int, preview: int | None, put: Callable[[ImageResult], None]) -> Request:
        id = f"{self._id}-{image}" if preview is None else f"{self._id}-{image}-preview-{preview}"

        def deliver(result: Result | End) -> None:
            put(ImageResult(image, preview, result))

        return new_request(self._client, id, self._model, work, deliver, self._body.priority)

    def _decode_preview(self, image: int, preview: Preview, put: Callable[[ImageResult], None]) -> None:
        work = self._works[image]
        decode = ImageWork("", work.width, work.height, work.steps, work.seed, latents=preview.latents)
        request = self._request(decode, image, preview.index, put)
        try:
            self._backend.gateway.submit([request])
        except Refusal:
            return  # a preview is not worth failing the image for
        self._requests.append(request)

    async def _event(self, kind: str, image: int, picture: Picture, **extra: Any) -> bytes:
        fields = {
            "type": kind,
            "created_at": int(time.time()),
            **self._settings,
            **self._metadata(image, picture),
            **extra,
        }
        fields["b64_json"] = await self._backend.image_pool.run(self._client, self._base64, picture)
        return named_event(fields)

    def _file(self, picture: Picture) -> bytes:
        return image_files.encode(picture, self._body.output_format, self._body.output_compression)

    def _base64(self, picture: Picture) -> str:
        return base64.b64encode(self._file(picture)).decode()

    def _metadata(self, image: int, picture: Picture) -> dict[str, Any]:
        return {"index": image, "seed": self._works[image].seed, "flagged": picture.flagged}

    def _usage(self, images: int) -> dict[str, Any]:
        """In latent tokens. The router has no tokenizer for an image model, so the prompt is not counted."""
        work, card = self._works[0], self._model.card
        assert isinstance(card, ImageCard)
        each = card.tokens(work.width, work.height)
        given = each if work.image else 0
        return {
            "input_tokens": given,
            "input_tokens_details": {"image_tokens": given, "text_tokens": 0},
            "output_tokens": each * images,
            "total_tokens": given + each * images,
        }


def _is_finished(result: Result | End) -> bool:
    """Whether the result is an image's `End`. Raises if the image failed."""
    if isinstance(result, End) and result.outcome is not Outcome.STOP:
        raise failure(result.outcome, result.message)
    return isinstance(result, End)
