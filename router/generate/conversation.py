"""Chat messages and tools, and the prompt that a model's template makes of them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Annotated, Any, Literal

from jinja2 import Template
from msgspec import Meta, Struct, ValidationError, convert

from adapter.chat_settings import RESERVED_VARIABLES
from router import limits
from router.errors import invalid
from router.generate.calling import Function
from router.generate.client_json import load_json, parse_arguments
from router.generate.formats.history import History
from router.generate.picture_prompt import IMAGE, PicturePrompt
from router.generate.template import prints_strings, render_within_limits
from router.generate.text_model import TextModel

_CURSOR = "\ue000baton\ue000"  # marks where a continued message ends, whatever the template puts after it


class ImageUrl(Struct):
    url: str
    detail: str | None = None


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None


class PicturePart(Part, kw_only=True):
    """A picture, in whichever API it came."""

    type: str = "image_url"
    url: str
    path: str  # its place in the request
    detail: str | None = None


class Invocation(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Struct):
    function: Invocation
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] | None = None


Messages = Annotated[list[Message], Meta(min_length=1, max_length=limits.MESSAGES)]
# Tools stay as they were sent, since templates print them key by key.
Tools = Annotated[list[dict[str, Any]], Meta(max_length=limits.TOOLS)]


def functions_of(tools: Tools) -> list[Function]:
    try:
        return [tool.function for tool in convert(tools, list[Tool])]
    except ValidationError as error:
        raise invalid("tools", f"must be a list of function tools: {error}.") from None


def render(
    model: TextModel,
    messages: list[Message],
    tools: Tools,
    variables: dict[str, Any],
    *,
    add_generation_prompt: bool,
    continued: bool,
    pictures: PicturePrompt | None = None,
) -> str:
    """With `continued`, the prompt ends inside the last message, for the model to go on with it."""
    if clash := sorted(RESERVED_VARIABLES & variables.keys()):
        raise invalid("chat_template_kwargs", f"can't set {clash[0]!r}. Use the request's own field.")
    history = model.chat_format.history
    turns = history.turns([_turn(message, f"messages[{place}]", history) for place, message in enumerate(messages)])
    if continued and isinstance(turns[-1]["content"], list):
        raise invalid("continue_final_message", "can't be honoured: the last message has a picture.")
    if continued:
        turns[-1]["content"] = (turns[-1]["content"] or "") + _CURSOR + " "
    template = (pictures and pictures.template(tools=bool(tools))) or model.template
    context: dict[str, Any] = {"documents": None, "add_generation_prompt": add_generation_prompt and not continued}
    context |= model.chat_format.variables | variables | {"messages": turns, "tools": history.tools(tools) or None}
    fill = partial(_fill, template)
    text = pictures.render(context, model.vocabulary, fill) if pictures else fill(context)
    if not continued:
        return text
    if _CURSOR not in text:
        raise invalid("continue_final_message", "can't be honoured: the chat template drops the last message.")
    prompt, _, rest = text.rpartition(_CURSOR)
    return prompt if rest.startswith(" ") else prompt.rstrip()  # a template that trims messages drops that space


def _fill(template: Template, context: dict[str, Any]) -> str:
    if not prints_strings(template):
        context = context | {"messages": list(map(_in_parts, context["messages"]))}
    try:
        return render_within_limits(template, context)
    except Exception as error:  # a template is a program, and an odd conversation can fail it in any way
        raise invalid("messages", f"were refused by the model's chat template: {error}") from None


def _in_parts(turn: dict[str, Any]) -> dict[str, Any]:
    content = turn["content"]
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def final_text(messages: list[Message]) -> str:
    return _text(messages[-1].content or "", f"messages[{len(messages) - 1}].content")


def pictures_of(messages: list[Message]) -> Iterator[PicturePart]:
    for number, message in enumerate(messages):
        for place, part in enumerate(message.content if isinstance(message.content, list) else ()):
            if isinstance(part, PicturePart):
                yield part
            elif _is_picture(part):
                path = f"messages[{number}].content[{place}].image_url"
                if part.image_url is None:
                    raise invalid(path, "is required.", "missing_required_parameter")
                given = ImageUrl(part.image_url) if isinstance(part.image_url, str) else part.image_url
                yield PicturePart(url=given.url, path=path, detail=given.detail)


def _is_picture(part: Part) -> bool:
    return part.type == "image_url"


def _turn(message: Message, path: str, history: History) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise invalid(f"{path}.content", f"is required in a {message.role} message.")
    turn: dict[str, Any] = {
        "role": "system" if message.role == "developer" else message.role,
        "content": _content(message.content or "", f"{path}.content"),
    }
    # Templates test whether a key is there, so an absent field must not become a null.
    reasoning = message.reasoning_content or message.reasoning
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning": reasoning,
        "reasoning_content": reasoning,
        # gpt-oss's name for it. Its template refuses a turn that has calls, text and reasoning.
        "thinking": None if message.tool_calls and turn["content"] else reasoning,
        "tool_calls": [_call(call, history) for call in message.tool_calls or ()],
    }
    return turn | {key: value for key, value in optional.items() if value}


def _content(content: str | list[Part], path: str) -> str | list[dict[str, str]]:
    """A string, which all templates take, unless it has a picture."""
    if isinstance(content, str) or not any(map(_is_picture, content)):
        return _text(content, path)
    parts, first = list[dict[str, str]](), 0
    for pictures, group in groupby(content, _is_picture):
        run = list(group)
        parts += [IMAGE] * len(run) if pictures else [{"type": "text", "text": _text(run, path, first)}]
        first += len(run)
    return parts


def _text(content: str | list[Part], path: str, first: int = 0) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for place, part in enumerate(content, first):
        text = {"text": part.text, "refusal": part.refusal}.get(part.type)
        if text is None:
            problem = f"is a {part.type[:40]!r} part with no text. Only text and image_url parts are served."
            raise invalid(f"{path}[{place}]", problem)
        texts.append(text)
    return "\n".join(texts)


def _call(call: PastCall, history: History) -> dict[str, Any]:
    """OpenAI sends arguments as a string of JSON, where most templates expect the object."""
    arguments = call.function.arguments or {}
    if history.text_arguments:
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    elif isinstance(arguments, str):
        with suppress(ValueError):  # a model may have streamed them broken, and the conversation must go on
            arguments = load_json(arguments, parse_arguments)
        if history.object_arguments and not isinstance(arguments, dict):
            arguments = {"unparsed": call.function.arguments}
    return {"id": call.id or "", "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
