"""Gathers a request's whole conversation: the previous responses' items, and its own with references resolved."""

import orjson
from msgspec import Struct

from router import limits
from router.api.backend import Backend
from router.api.client import Client
from router.api.responses.body import ResponsesBody
from router.api.responses.items import reference_of
from router.api.responses.record import Json
from router.api.responses.stored import StoredResponse, not_found, opened, work_on
from router.api.responses.writer import response_id_of
from router.errors import invalid

MAX_REFERENCED = 256  # responses that the items of one request may refer to


class Conversation(Struct):
    earlier: list[Json]
    items: list[Json]
    stored_bytes: int  # about how much of it came from the store

    def encode(self, id: str) -> bytes:
        """Each response keeps all of it, so that none depends on another that may expire. Blocks."""
        items = [*self.earlier, *self.items]
        named = [item | {"id": item.get("id") or f"in_{id[-16:]}_{place}"} for place, item in enumerate(items)]
        return orjson.dumps(named)


async def gather(backend: Backend, client: Client, body: ResponsesBody) -> Conversation:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else list(body.input)
    conversation, limit = Conversation([], items, 0), backend.conversation_limit(client.tenant)
    if body.previous_response_id:
        async with opened(backend, client, body.previous_response_id, "previous_response_id") as stored:
            conversation.earlier, conversation.stored_bytes = await work_on(
                backend, client, stored, _whole_conversation
            )
    if len(conversation.earlier) + len(items) > limits.MESSAGES:
        raise invalid("input", f"makes a conversation of more than {limits.MESSAGES} items. Start a new one.")

    outputs: dict[str, dict[str, tuple[Json, int]]] = {}  # by response, and then by item
    for place, item_id in (await backend.pool_for(client).admit(client, _references, items)).items():
        param, id = f"input[{place}].id", response_id_of(item_id)
        if item_id.startswith("in_"):
            raise invalid(param, "names an input item. Only output items can be referred to.", "item_not_found")
        if id not in outputs:
            async with opened(backend, client, id, param) as stored:
                outputs[id] = await work_on(backend, client, stored, _outputs)
        if item_id not in outputs[id]:
            raise not_found(item_id, param)
        items[place], size = outputs[id][item_id]
        conversation.stored_bytes += size
        if conversation.stored_bytes > limit:
            break
    if conversation.stored_bytes > limit:
        raise invalid("input", f"draws on more than {limit} stored bytes. Start a new conversation.")
    return conversation


def _whole_conversation(stored: StoredResponse) -> tuple[list[Json], int]:
    if not stored.has_ended:
        raise invalid("previous_response_id", "names a response that has not ended. Wait for it, or cancel it.")
    output = stored.output_items()
    return stored.input_items() + output, len(stored.opening.conversation) + len(orjson.dumps(output))


def _outputs(stored: StoredResponse) -> dict[str, tuple[Json, int]]:
    return {item["id"]: (item, len(orjson.dumps(item))) for item in stored.output_items()}


def _references(items: list[Json]) -> dict[int, str]:
    found = {place: id for place, item in enumerate(items) if (id := reference_of(item, f"input[{place}]"))}
    if len(set(map(response_id_of, found.values()))) > MAX_REFERENCED:
        raise invalid("input", f"refers to more than {MAX_REFERENCED} responses. Send their items themselves.")
    return found
