"""The prompt of a conversation that has pictures: the template's placeholders, expanded as the processor would."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from jinja2 import Template
from msgspec import Struct

from adapter.vision import Expansion, PictureFormat, PromptPicture, Size
from router.errors import ApiError, invalid
from router.generate.formats.history import Turn
from router.generate.template import SANDBOX
from router.generate.vocabulary import Vocabulary, too_long

# Where users' text spells a picture's token, this goes inside it. The two sides are then tokenized apart, as text.
_BREAK = "\ue001baton\ue001"
IMAGE = {"type": "image"}  # the part that templates know

_compile = lru_cache(16)(SANDBOX.from_string)


class ReadPicture(Struct, frozen=True):
    path: str  # its place in the request
    file: bytes
    digest: bytes
    size: Size
    expansion: Expansion


class PicturePrompt:
    """Its methods block."""

    def __init__(self, form: PictureFormat, pictures: list[ReadPicture]) -> None:
        self._form, self._pictures = form, pictures

    def template(self, *, tools: bool) -> Template | None:
        """The processor's own, unless that would drop the request's tools."""
        source = self._form.chat_template
        return _compile(source) if source and (not tools or "tools" in source) else None

    def render(self, context: dict[str, Any], vocabulary: Vocabulary, render: Callable[[dict[str, Any]], str]) -> str:
        """The text, with a placeholder for each picture and no other."""
        placeholder, count = self._form.placeholder, len(self._pictures)
        special_tokens = {name: value for name, value in context.items() if name.endswith("_token")}
        context = _escaped(context, {placeholder, vocabulary.name(self._form.slot)}) | special_tokens
        if (moved := _with_user_pictures(context["messages"])) != context["messages"]:
            try:
                if (text := render(context)).count(placeholder) == count:
                    return text
            except ApiError:
                pass  # like most templates, it takes only text from a tool
        if (text := render(context | {"messages": moved})).count(placeholder) != count:
            problem = (
                f"have {count} pictures, and the model's chat template prints {text.count(placeholder)}. "
                "Put them in the user's messages."
            )
            raise invalid("messages", problem)
        return text

    def tokenize(
        self, text: str, vocabulary: Vocabulary, *, limit: int, special: bool
    ) -> tuple[list[int], list[PromptPicture]]:
        """Of what `render` gave."""
        first, *rest = text.split(self._form.placeholder)
        text = first + "".join(each.expansion.text + after for each, after in zip(self._pictures, rest, strict=True))
        before, after = vocabulary.frame if special else ([], [])
        ids = list(before)
        for piece in filter(None, text.split(_BREAK)):
            ids += vocabulary.encode(piece, "messages", limit=limit, special=False)
            if len(ids) > 2 * limit:
                raise too_long("messages", f"at least {len(ids)}", limit)
        placed, end = [], 0
        for each in self._pictures:
            start = ids.index(self._form.slot, end)
            end = start + each.expansion.length
            placed.append(PromptPicture(each.digest, start, end, each.size, each.expansion.shift, each.file))
        return ids + after, placed


def _escaped(value: Any, tokens: set[str]) -> Any:
    if isinstance(value, dict):
        return {_escaped(key, tokens): _escaped(each, tokens) for key, each in value.items()}
    if isinstance(value, list):
        return [_escaped(each, tokens) for each in value]
    for token in tokens if isinstance(value, str) else ():
        value = value.replace(token, token[0] + _BREAK + token[1:])
    return value


def _with_user_pictures(turns: list[Turn]) -> list[Turn]:
    """Moves the pictures in a run of tools' results to the start of a user's message after it."""
    moved, pictures = list[Turn](), list[dict[str, str]]()
    for turn in turns:
        content = turn["content"]
        if turn["role"] == "tool" and isinstance(content, list) and IMAGE in content:
            pictures += [IMAGE] * content.count(IMAGE)
            turn = turn | {"content": "\n".join(part["text"] for part in content if part != IMAGE)}
        elif pictures and turn["role"] == "user":
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            turn, pictures = turn | {"content": pictures + parts}, []
        elif pictures and turn["role"] != "tool":
            moved.append({"role": "user", "content": pictures})
            pictures = []
        moved.append(turn)
    return moved + [{"role": "user", "content": pictures}] * bool(pictures)
