"""The items of a conversation in the Responses API, as a template's messages."""

from typing import Any, Literal

from msgspec import Struct

from router.api.body import check_part
from router.api.responses.record import Json
from router.api.responses.tools import CUSTOM_ARGUMENT, Callee
from router.api.turns import Piece, Turns, joined
from router.errors import invalid
from router.generate.conversation import PicturePart


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None


class _Item(Struct):
    type: str = "message"
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _Reasoning(Struct):
    content: list[_Part] = []
    summary: list[_Part] = []


class _Call(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""  # a custom tool's


class _Result(Struct):
    call_id: str
    output: str | list[_Part]


def reference_of(item: Json, path: str) -> str | None:
    """The id of an earlier output item, if this item only stands for that."""
    checked = check_part(item, _Item, path)
    if checked.type == "item_reference" or (checked.id and not item.get("type") and "role" not in item):
        if not checked.id:
            raise invalid(f"{path}.id", "is required.", "missing_required_parameter")
        return checked.id
    return None


def add_item(turns: Turns, item: Json, path: str) -> None:
    match kind := check_part(item, _Item, path).type:
        case "message":
            message = check_part(item, _Message, path)
            role = "system" if message.role == "developer" else message.role
            turns.say(role, *_pieces(message.content, f"{path}.content"))
        case "reasoning":
            reasoning = check_part(item, _Reasoning, path)
            turns.reasoning(_text(reasoning.content, f"{path}.content") or _text(reasoning.summary, f"{path}.summary"))
        case "function_call" | "custom_tool_call":
            call = check_part(item, _Call, path)
            arguments = call.arguments if kind == "function_call" else {CUSTOM_ARGUMENT: call.input}
            turns.call(call.call_id, Callee(call.name, call.namespace).function_name, arguments)
        case "function_call_output" | "custom_tool_call_output":
            result = check_part(item, _Result, path)
            if not turns.has_call(result.call_id):
                problem = "matches no earlier call. Send the call too, or its response as `previous_response_id`."
                raise invalid(f"{path}.call_id", problem)
            turns.result(result.call_id, _pieces(result.output, f"{path}.output"))
        case _:
            served = "messages, reasoning, and the calls and outputs of function and custom tools"
            raise invalid(f"{path}.type", f"can't be {kind[:64]!r}. Served are {served}.", "unsupported_parameter")


def listed(item: Json) -> Json:
    """As /input_items gives it, where a message always has its type and a list of parts."""
    if item.get("type") not in (None, "message"):
        return item
    content = item["content"]
    if isinstance(content, str):
        kind: Json = (
            {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
        )
        content = [kind | {"text": content}]
    return {"status": "completed"} | item | {"type": "message", "content": content}


def _pieces(content: str | list[_Part], path: str) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    return joined([_piece(part, f"{path}[{place}]") for place, part in enumerate(content)], "\n")


def _piece(part: _Part, path: str) -> Piece:
    if part.type != "input_image":
        return _part_text(part, path)
    if part.image_url is None:
        raise invalid(f"{path}.image_url", "is required, since no files are kept here.", "missing_required_parameter")
    return PicturePart(url=part.image_url, path=f"{path}.image_url", detail=part.detail)


def _text(parts: list[_Part], path: str) -> str:
    return "\n".join(_part_text(part, f"{path}[{place}]") for place, part in enumerate(parts))


def _part_text(part: _Part, path: str) -> str:
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise invalid(path, f"is a {part.type[:40]!r} part with no text. Only text and input_image parts are served.")
    return text
