"""/v1/messages and /v1/messages/count_tokens."""

from aiohttp import web

from router.api.anthropic.body import FIELD_NAMES, MessagesBody
from router.api.anthropic.writer import MessageWriter
from router.api.backend import BACKEND
from router.api.body import fields_renamed, json_reply, read_body
from router.api.client import client_of
from router.api.openapi import takes
from router.ids import new_id


@takes(MessagesBody)
async def create(http: web.Request) -> web.StreamResponse:
    body = await read_body(http, MessagesBody, pictures=True)
    backend, client, id = http.app[BACKEND], client_of(http), f"msg_{new_id()}"
    with fields_renamed(FIELD_NAMES):
        request, notes = await backend.pool_for(client).admit(client, body.request)
        chat = await request.prepare(backend, client, id)
    generation, writer = chat.generation, MessageWriter(id, body, chat)
    generation.notes |= notes
    if body.stream:
        return await generation.stream(http, writer)
    return json_reply(await generation.whole(writer.whole), generation.headers())


@takes(MessagesBody)
async def count_tokens(http: web.Request) -> web.Response:
    body = await read_body(http, MessagesBody, pictures=True)
    backend, client = http.app[BACKEND], client_of(http)
    with fields_renamed(FIELD_NAMES):
        request, notes = await backend.pool_for(client).admit(client, body.request)
        return json_reply({"input_tokens": await request.count_tokens(backend, client)}, notes)


ROUTES = [web.post("/v1/messages", create), web.post("/v1/messages/count_tokens", count_tokens)]
