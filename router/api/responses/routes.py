"""/v1/responses, and the routes of a stored response."""

import time
from collections.abc import Callable
from contextlib import suppress

import orjson
from aiohttp import web
from msgspec import Raw, Struct, structs

from router.api.access import stop_counting
from router.api.backend import BACKEND
from router.api.body import check_part, fields_renamed, json_reply, read_body
from router.api.chat_request import ChatRequest
from router.api.client import Client, client_of
from router.api.hosted_tools import note_on_hosted
from router.api.jobs import JOBS
from router.api.listing import ListQuery, list_page
from router.api.openapi import takes
from router.api.responses.background import ResponseJob
from router.api.responses.body import FIELD_NAMES, ResponsesBody
from router.api.responses.conversation import Conversation, gather
from router.api.responses.follow import follow
from router.api.responses.foreground import Foreground
from router.api.responses.items import listed
from router.api.responses.record import Ending, Json, Opening, Plan, Progress
from router.api.responses.recorder import Recorder
from router.api.responses.stored import StoredResponse, key_of, new_response_id, not_found, opened, work_on
from router.api.responses.tools import Toolbox
from router.api.responses.writer import ResponseWriter
from router.api.stored_json import encode
from router.errors import ApiError, invalid


class RetrieveQuery(Struct):
    stream: bool = False
    starting_after: int = -1


@takes(ResponsesBody)
async def create(http: web.Request) -> web.StreamResponse:
    backend, body, id = http.app[BACKEND], await read_body(http, ResponsesBody, pictures=True), new_response_id()
    with fields_renamed(FIELD_NAMES):
        client, conversation, toolbox, request = await _translate(http, body)
        recorder = Recorder(await request.prepare(backend, client, id), toolbox)
    generation, model = recorder.generation, recorder.model.name
    generation.notes |= note_on_hosted(toolbox.hosted, others=bool(toolbox.functions))

    def make_opening() -> Opening:
        items = Raw(conversation.encode(id))
        opening = Opening(id=id, created_at=int(time.time()), settings=body.settings(model), conversation=items)
        if body.background:
            work = structs.replace(generation.choices[0].work, lora=recorder.model.lora)
            rest = encode(structs.replace(body, model=model, input=[]))
            opening.plan = Raw(encode(Plan(Raw(rest), work, sorted(work.needs))))
        return opening

    opening = await backend.pool_for(client).run(client, make_opening)
    if not body.background:
        if body.store:
            await backend.store.read(key_of(client, id))  # if the store is down, say so before any work is done
        foreground = Foreground(backend, client, recorder, opening, must_store=bool(body.store))
        return await foreground.respond(http, streamed=body.stream)
    await ResponseJob(backend, key_of(client, id)).start(http.app[JOBS], client, recorder, opening)
    stop_counting(http)  # the job has taken its place
    if body.stream:
        return await follow(http, StoredResponse(opening), -1, generation.notes)
    return json_reply(ResponseWriter(opening).response(), generation.notes)


@takes(ResponsesBody)
async def count_tokens(http: web.Request) -> web.Response:
    with fields_renamed(FIELD_NAMES):
        client, _, _, request = await _translate(http, await read_body(http, ResponsesBody, pictures=True))
        count = await request.count_tokens(http.app[BACKEND], client)
    return json_reply({"object": "response.input_tokens", "input_tokens": count})


async def compact(http: web.Request) -> web.Response:
    raise ApiError(404, "This server does not compact conversations. Have the model write a summary instead.")


async def retrieve(http: web.Request) -> web.StreamResponse:
    query = check_part(dict(http.query), RetrieveQuery, "")
    if not query.stream:
        return await _reply(http, StoredResponse.response)
    async with opened(http.app[BACKEND], client_of(http), http.match_info["id"]) as stored:
        return await follow(http, stored, query.starting_after, {})


async def cancel(http: web.Request) -> web.Response:
    backend, client, id = http.app[BACKEND], client_of(http), http.match_info["id"]
    async with opened(backend, client, id) as stored:
        if not stored.opening.is_background:
            raise ApiError(400, "Only a background response can be cancelled, and this one has ended.")
    await backend.store.finish(key_of(client, id), None, encode(Progress(ending=Ending("cancelled"))))
    return await _reply(http, StoredResponse.response)


async def delete(http: web.Request) -> web.Response:
    id = http.match_info["id"]
    if not await http.app[BACKEND].store.delete(key_of(client_of(http), id)):
        raise not_found(id)
    return json_reply({"id": id, "object": "response.deleted", "deleted": True})


async def list_input(http: web.Request) -> web.Response:
    query = check_part(dict(http.query), ListQuery, "")

    def page(stored: StoredResponse) -> Json:
        items = stored.input_items()[:: 1 if query.order == "asc" else -1]
        if query.after is not None:
            if query.after not in (ids := [item["id"] for item in items]):
                raise invalid("after", "names no input item of this response.")
            items = items[len(ids) - ids[::-1].index(query.after) :]  # the last, or a repeated id would page for ever
        return list_page(list(map(listed, items[: query.limit])), has_more=len(items) > query.limit)

    return await _reply(http, page)


async def _translate(http: web.Request, body: ResponsesBody) -> tuple[Client, Conversation, Toolbox, ChatRequest]:
    backend = http.app[BACKEND]
    conversation = await gather(backend, client_of(http), body)
    client = client_of(http).holding(conversation.stored_bytes)
    toolbox = await backend.pool_for(client).admit(client, Toolbox, body.tools)
    request = await backend.pool_for(client).run(
        client, body.request, conversation.earlier, conversation.items, toolbox
    )
    return client, conversation, toolbox, request


async def _reply(http: web.Request, view: Callable[[StoredResponse], Json]) -> web.Response:
    """Sends the reply itself, so that it counts against the tenant's budget until the client has read it."""
    backend, client = http.app[BACKEND], client_of(http)
    async with opened(backend, client, http.match_info["id"]) as stored:
        reply = json_reply(await work_on(backend, client, stored, lambda stored: orjson.dumps(view(stored))))
        with suppress(ConnectionError):
            await reply.prepare(http)
            await reply.write_eof()
    return reply


ROUTES = [
    web.post("/v1/responses", create),
    web.post("/v1/responses/input_tokens", count_tokens),
    web.post("/v1/responses/compact", compact),
    web.get("/v1/responses/{id}", retrieve),
    web.delete("/v1/responses/{id}", delete),
    web.post("/v1/responses/{id}/cancel", cancel),
    web.get("/v1/responses/{id}/input_items", list_input),
]
