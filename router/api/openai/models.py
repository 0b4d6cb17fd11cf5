"""/v1/models."""

import time

from aiohttp import web

from adapter.card import TextCard, kind_of
from router.api.access import tenant_of
from router.api.backend import BACKEND
from router.api.body import json_reply
from router.request import Model

_STARTED = int(time.time())


async def list_all(request: web.Request) -> web.Response:
    models = request.app[BACKEND].models(tenant_of(request))
    listed = sorted(models.values(), key=lambda model: (bool(model.lora), model.name))  # clients often take the first
    return json_reply({"object": "list", "data": [*map(_describe, listed)]})


async def retrieve(request: web.Request) -> web.Response:
    return json_reply(_describe(request.app[BACKEND].named(tenant_of(request), request.match_info["name"])))


def _describe(model: Model) -> dict[str, object]:
    text = isinstance(model.card, TextCard)
    return {
        "id": model.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "baton",
        "root": model.name,
        "parent": model.parent,
        "kind": kind_of(model.card),
        "takes_pictures": bool(model.processor),
        "max_model_len": model.max_tokens if text else None,
    }
