"""Reads a tool call's JSON as it is written, so that its arguments can be streamed."""

import secrets
import string
from dataclasses import dataclass
from typing import Any

import orjson

from router.generate.chat_format import CallFormat
from router.generate.conversation import Function

_ARGUMENT_KEYS = ("arguments", "parameters")
_ID_LETTERS = string.ascii_letters + string.digits


@dataclass(frozen=True, slots=True)
class Calling:
    """The calls that a reply may make."""

    format: CallFormat
    functions: list[Function]
    required: bool
    parallel: bool

    def accepts(self, name: object) -> bool:
        # With no tags around it, only a known name tells a call from an answer that happens to be JSON.
        if self.format is CallFormat.LLAMA:
            return any(function.name == name for function in self.functions)
        return isinstance(name, str)


class CallReader:
    """Takes text from a call's opening brace on, and finds where the call ends."""

    def __init__(self, calling: Calling) -> None:
        self._calling = calling
        self._depth = 0
        self._quoted = self._escaped = False
        self._probed = self._streaming = False
        self._read: list[str] = []  # the text so far, kept until it is known to be a call
        self.id = "".join(secrets.choice(_ID_LETTERS) for _ in range(9))  # Mistral's templates take no other shape
        self.name: str | None = None
        self.done = False

    @property
    def text(self) -> str:
        """What was read, if it turned out to be no call."""
        return "".join(self._read)

    def push(self, text: str) -> tuple[str, str]:
        """Returns more of the arguments, and what follows the call."""
        arguments: list[str] = []
        for place, letter in enumerate(text):
            if letter == "<" and not self._quoted:  # the closing tag came with braces still open
                self.done = True
                return "".join(arguments) or self._whole("}"), text[place:]
            if self.name is None:
                self._read.append(letter)
            self._track(letter)
            if self._depth == 2 and not self._probed:
                self._probed = True
                self._streaming = self._opens_arguments()
            if self._streaming:
                arguments.append(letter)
                self._streaming = self._depth > 1
            if self._depth == 0:
                self.done = True
                return "".join(arguments) or self._whole(""), text[place + 1 :]
        return "".join(arguments), ""

    def _track(self, letter: str) -> None:
        if self._escaped:
            self._escaped = False
        elif letter == '"':
            self._quoted = not self._quoted
        elif self._quoted:
            self._escaped = letter == "\\"
        else:
            self._depth += (letter in "{[") - (letter in "}]")

    def _opens_arguments(self) -> bool:
        """Whether the object that has just opened is the arguments, with the name already given."""
        head = self._parse("}}")
        if self._calling.accepts(head.get("name")) and list(head)[-1] in _ARGUMENT_KEYS:
            self.name = head["name"]
        return self.name is not None

    def _whole(self, closing: str) -> str:
        """The arguments of a call that could not be streamed: they came first, as a string, or not at all."""
        if self.name is not None:
            return ""
        call = self._parse(closing)
        keys = [key for key in _ARGUMENT_KEYS if key in call]
        if not self._calling.accepts(call.get("name")) or not (keys or len(call) == 1):
            return ""
        arguments = (call[keys[0]] if keys else None) or {}
        try:
            text = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
        except orjson.JSONEncodeError:  # nested too deeply
            return ""
        self.name = call["name"]
        return text

    def _parse(self, closing: str) -> dict[str, Any]:
        try:
            call: dict[str, Any] = orjson.loads(self.text + closing)
        except orjson.JSONDecodeError:
            return {}
        return call
