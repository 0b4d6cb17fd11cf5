"""Splits an assistant's output into reasoning, content and tool calls, as it arrives.

The result does not depend on where the text was cut, so a stream and a whole reply agree. The exception is a call
whose arguments are not JSON: a whole reply keeps it as content, but a stream has sent its start by then.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import orjson

from router.generate.chat_format import CALL, END_CALL, END_THINK, PYTHON_TAG, THINK, CallFormat, Thinking
from router.generate.tool_calls import Calling, CallReader


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # as OpenAI streams them


def _cut(text: str, tag: str) -> tuple[str, str]:
    """Cuts before the first tag, or before an end that may yet become one."""
    place = text.find(tag)
    if place < 0:
        place = text.rfind("<", -len(tag))
        if place < 0 or not tag.startswith(text[place:]):
            return text, ""
    return text[:place], text[place:]


def _is_json(text: str) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True


class OutputParser:
    """Each state takes text, and returns what it leaves for the next state. It holds what it can't judge yet."""

    def __init__(self, thinking: Thinking, calling: Calling | None) -> None:
        self._calling = calling
        self._state: Callable[[str], str] = self._answer_start
        if thinking is not Thinking.NO:
            self._state = self._reasoning if thinking is Thinking.OPEN else self._opening
        self._held = ""
        self._gap: list[str] = []  # blanks that count only if more text follows them
        self._trim = thinking is Thinking.OPEN  # a tag has just passed, so blanks are its padding
        self._reader: CallReader | None = None
        self._lead = ""  # the tag before the call being read
        self._parts = Parts()
        self._whole = False
        self.calls = 0

    def push(self, text: str, *, last: bool = False) -> Parts:
        self._parts = Parts()
        text, self._held = self._held + text, ""
        while text:
            text = self._state(text)
        if last:
            self._finish()
        return self._parts

    def split(self, text: str) -> Parts:
        """Takes all of the output at once, so each call can be checked before it counts."""
        self._whole = True
        return self.push(text, last=True)

    def _finish(self) -> None:
        if self._state == self._reasoning:
            self._parts.reasoning += self._padded(self._held)
        elif self._reader is None or self._reader.name is None:
            self._parts.content += self._padded(self._lead + (self._reader.text if self._reader else "") + self._held)
            if not self.calls:
                self._parts.content += "".join(self._gap)

    def _padded(self, text: str) -> str:
        """Passes text on, less the blanks that may turn out to stand next to a tag."""
        if self._trim:
            text = text.lstrip()
            self._trim = not text
        solid = text.rstrip()
        if not solid:
            self._gap.append(text)
            return ""
        gap, self._gap = "".join(self._gap), [text[len(solid) :]]
        return gap + solid

    def _passed_tag(self, state: Callable[[str], str]) -> None:
        self._state, self._trim, self._gap = state, True, []

    def _skip_blanks(self, text: str) -> str:
        solid = text.lstrip()
        self._padded(text[: len(text) - len(solid)])
        return solid

    def _opening(self, text: str) -> str:
        text = self._skip_blanks(text)
        if text.startswith(THINK):
            self._passed_tag(self._reasoning)
            return text[len(THINK) :]
        if THINK.startswith(text):
            self._held = text
            return ""
        self._state = self._answer_start
        return text

    def _reasoning(self, text: str) -> str:
        thought, rest = _cut(text, END_THINK)
        self._parts.reasoning += self._padded(thought)
        if rest.startswith(END_THINK):
            self._passed_tag(self._answer_start)
            return rest[len(END_THINK) :]
        self._held = rest
        return ""

    def _answer_start(self, text: str) -> str:
        if self._calling and self._calling.format is CallFormat.HERMES:
            self._state = self._between_calls
            return text
        text = self._skip_blanks(text)
        if self._calling:
            if self.calls and text.startswith(";"):
                return text[1:]
            if text.startswith(PYTHON_TAG):
                return text[len(PYTHON_TAG) :]
            if text.startswith("{"):
                self._state = self._call
                return text
        if not text or (self._calling and PYTHON_TAG.startswith(text)):
            self._held = text
            return ""
        self._state = self._plain
        return text

    def _plain(self, text: str) -> str:
        self._parts.content += "".join(self._gap) + text
        self._gap = []
        return ""

    def _between_calls(self, text: str) -> str:
        content, rest = _cut(text, CALL)
        self._parts.content += self._padded(content)
        if rest.startswith(CALL):
            self._state, self._lead = self._call_start, CALL
            return rest[len(CALL) :]
        self._held = rest
        return ""

    def _call_start(self, text: str) -> str:
        solid = text.lstrip()
        self._lead += text[: len(text) - len(solid)]
        if solid.startswith("{"):
            self._state = self._call
        elif solid:
            self._no_call("")
        return solid

    def _call(self, text: str) -> str:
        assert self._calling
        reader = self._reader = self._reader or CallReader(self._calling)
        known = reader.name is not None
        arguments, rest = reader.push(text)
        if self._whole and reader.name is not None and not _is_json(arguments):
            self._reader = None
            self._no_call(text.removesuffix(rest))
            return rest
        call: dict[str, Any] = {"function": {"arguments": arguments}}
        if reader.name is not None and not known:
            self.calls += 1
            call = {"id": reader.id, "type": "function", "function": {"name": reader.name, "arguments": arguments}}
        if arguments and (self._calling.parallel or self.calls == 1):
            self._parts.calls.append({"index": self.calls - 1, **call})
        if reader.done:
            self._reader = None
            if reader.name is None:
                self._no_call(reader.text)
            else:
                self._passed_tag(self._call_end if self._lead else self._answer_start)
                self._lead = ""
        return rest

    def _no_call(self, text: str) -> None:
        """What looked like a call is content after all."""
        self._parts.content += self._padded(self._lead + text)
        self._state, self._lead = self._between_calls if self._lead else self._plain, ""

    def _call_end(self, text: str) -> str:
        text = text.lstrip(" \t\r\n}")
        if len(text) < len(END_CALL) and END_CALL.startswith(text):
            self._held = text
            return ""
        self._state = self._between_calls
        return text.removeprefix(END_CALL)
