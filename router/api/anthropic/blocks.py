"""The messages of Anthropic's API and their blocks, as a template's messages."""

import re
from typing import Any, Literal

from msgspec import Struct

from router.api.body import check_part
from router.api.turns import Piece, Turns, joined
from router.errors import invalid
from router.generate.conversation import PicturePart

Content = str | list[dict[str, Any]]

# Claude Code opens its system prompt with this line. It differs in each request, so no prefix would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


class _Block(Struct):
    type: str


class _Text(Struct):
    text: str


class _Thinking(Struct):
    thinking: str = ""


class _ToolUse(Struct):
    id: str
    name: str
    input: dict[str, Any] = {}


class _ToolResult(Struct):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False


class _ToolReference(Struct):
    tool_name: str


class _TextSource(Struct):
    type: str
    data: str = ""


class _Document(Struct):
    source: _TextSource
    title: str = ""


class _ImageSource(Struct):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class _Image(Struct):
    source: _ImageSource


def add_system(turns: Turns, system: Content) -> None:
    for block, path in _blocks(system, "system"):
        if text := _BILLING_LINE.sub("", _text(block, path)):
            turns.say("system", text)


def add_message(turns: Turns, message: InputMessage, path: str) -> None:
    for block, where in _blocks(message.content, f"{path}.content"):
        match check_part(block, _Block, where).type, message.role:
            case "thinking" | "redacted_thinking", "assistant":
                turns.reasoning(check_part(block, _Thinking, where).thinking)
            case "tool_use", "assistant":
                use = check_part(block, _ToolUse, where)
                turns.call(use.id, use.name, use.input)
            case "tool_result", "user":
                result = check_part(block, _ToolResult, where)
                if not turns.has_call(result.tool_use_id):
                    raise invalid(f"{where}.tool_use_id", "matches no earlier `tool_use` block.")
                pieces = joined([_piece(*each) for each in _blocks(result.content, f"{where}.content")], "\n")
                turns.result(result.tool_use_id, joined(["Error: ", *pieces], "") if result.is_error else pieces)
            case _:
                turns.say(message.role, _piece(block, where))


def _blocks(content: Content, path: str) -> list[tuple[dict[str, Any], str]]:
    if isinstance(content, str):
        return [({"type": "text", "text": content}, path)]
    return [(block, f"{path}[{place}]") for place, block in enumerate(content)]


def _piece(block: dict[str, Any], path: str) -> Piece:
    if check_part(block, _Block, path).type != "image":
        return _text(block, path)
    source = check_part(block, _Image, path).source
    return PicturePart(url=source.url if source.type == "url" else f"data:;base64,{source.data}", path=f"{path}.source")


def _text(block: dict[str, Any], path: str) -> str:
    match kind := check_part(block, _Block, path).type:
        case "text":
            return check_part(block, _Text, path).text
        case "tool_reference":
            return check_part(block, _ToolReference, path).tool_name
        case "document":
            document = check_part(block, _Document, path)
            if document.source.type != "text":
                raise invalid(f"{path}.source.type", 'must be "text". Extract the text first.', "unsupported_parameter")
            return f"{document.title}\n\n{document.source.data}" if document.title else document.source.data
    served = "text, images, the assistant's thinking and tool_use, and the user's tool_result"
    raise invalid(f"{path}.type", f"can't be {kind[:64]!r} here. Served are {served}.", "unsupported_parameter")
