"""The items of a response's output, and the events that open, extend and close each kind."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import ClassVar

import orjson

from router.api.responses.record import Json, Piece
from router.api.responses.tools import CUSTOM_ARGUMENT

Events = Iterator[tuple[str, Json]]  # each with its type, without the leading "response."
Logprobs = list[orjson.Fragment]


class OutputItem(ABC):
    prefix: ClassVar[str]

    def __init__(self, suffix: str) -> None:
        self.id, self.status = f"{self.prefix}_{suffix}", "in_progress"
        self._texts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def json(self) -> Json:
        return {"id": self.id, "status": self.status} | self._fields()

    def open(self) -> Events:
        yield "output_item.added", {"item": self.json()}

    def extend(self, text: str, logprobs: Logprobs) -> Events:
        self._texts.append(text)
        yield from self._extended(text, logprobs)

    def close(self, status: str) -> Events:
        self.status = status
        yield from self._closed()
        yield "output_item.done", {"item": self.json()}

    @abstractmethod
    def _fields(self) -> Json: ...

    @abstractmethod
    def _extended(self, text: str, logprobs: Logprobs) -> Events: ...

    @abstractmethod
    def _closed(self) -> Events: ...


class _ContentItem(OutputItem):
    """It has one part, which events of its own open and close."""

    def open(self) -> Events:
        yield "output_item.added", {"item": self.json() | {"content": []}}
        yield "content_part.added", self._at(part=self._part())

    def _at(self, **fields: object) -> Json:
        return {"item_id": self.id, "content_index": 0, **fields}

    @abstractmethod
    def _part(self) -> Json: ...


class MessageItem(_ContentItem):
    prefix = "msg"

    def __init__(self, suffix: str) -> None:
        super().__init__(suffix)
        self._logprobs: Logprobs = []

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._part()]}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": list(self._logprobs)}

    def _extended(self, text: str, logprobs: Logprobs) -> Events:
        self._logprobs += logprobs
        yield "output_text.delta", self._at(delta=text, logprobs=logprobs)

    def _closed(self) -> Events:
        yield "output_text.done", self._at(text=self.text, logprobs=self._logprobs)
        yield "content_part.done", self._at(part=self._part())


class ReasoningItem(_ContentItem):
    prefix = "rs"

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": [self._part()]}

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self.text}

    def _extended(self, text: str, logprobs: Logprobs) -> Events:
        yield "reasoning_text.delta", self._at(delta=text)

    def _closed(self) -> Events:
        yield "reasoning_text.done", self._at(text=self.text)
        yield "content_part.done", self._at(part=self._part())


class FunctionCallItem(OutputItem):
    prefix = "fc"

    def __init__(self, suffix: str, call: Piece) -> None:
        super().__init__(suffix)
        self._call = {"call_id": call.call_id, "name": call.text}
        if call.namespace:
            self._call["namespace"] = call.namespace

    def _fields(self) -> Json:
        return {"type": "function_call", **self._call, "arguments": self.text}

    def _extended(self, text: str, logprobs: Logprobs) -> Events:
        yield "function_call_arguments.delta", {"item_id": self.id, "delta": text}

    def _closed(self) -> Events:
        yield "function_call_arguments.done", {"item_id": self.id, "name": self._call["name"], "arguments": self.text}


class CustomCallItem(FunctionCallItem):
    """The model writes the input as a function's one argument, so it is sent once that is whole."""

    prefix = "ctc"

    def _input(self) -> str:
        with suppress(ValueError, LookupError, TypeError):
            return str(orjson.loads(self.text)[CUSTOM_ARGUMENT])
        return self.text

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": self._input()}

    def _extended(self, text: str, logprobs: Logprobs) -> Events:
        yield from ()

    def _closed(self) -> Events:
        yield "custom_tool_call_input.delta", {"item_id": self.id, "delta": self._input()}
        yield "custom_tool_call_input.done", {"item_id": self.id, "input": self._input()}
