"""What the two text routes' replies have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import orjson
from msgspec import Struct

from adapter.results import Score, Token
from router.api.ids import new_id
from router.api.text_body import StreamOptions, TextBody

Json = dict[str, Any]

_HEAD = b'data: %b,"choices":[{"index":%d,"finish_reason":null,"logprobs":null,'
_USAGE_TAIL = b'}],"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}}\n\n'


class Step(Struct, frozen=True):
    """A token, with the text that it lets out."""

    token: Token | None  # None if the choice ended without one
    text: str
    finish: str | None = None
    stop_reason: str | int | None = None


def usage(prompt: int, completion: int, cached: int | None = None) -> Json:
    counts: Json = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return counts if cached is None else counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def finite(logprob: float) -> float:
    """JSON has no minus infinity. This is OpenAI's stand-in."""
    return logprob if logprob > -9999.0 else -9999.0


class Envelope:
    """The fields around the choices."""

    def __init__(self, prefix: str, kind: str, model: str, body: TextBody) -> None:
        self.id = f"{prefix}-{new_id()}"
        self.fields: Json = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        options = (body.stream and body.stream_options) or StreamOptions()
        self.running_usage = bool(options.continuous_usage_stats)
        self.final_usage = bool(options.include_usage) or self.running_usage
        self.token_ids = body.return_token_ids
        self.tail = b'}],"usage":null}\n\n' if self.final_usage else b"}]}\n\n"  # of a plain chunk

    def event(self, choices: list[Json], counts: Json | None = None) -> bytes:
        tail = {"usage": counts} if self.final_usage else {}
        return b"data: %b\n\n" % orjson.dumps({**self.fields, "choices": choices, **tail})


class Writer(ABC):
    """Writes one choice: as a chunk for each step, or whole."""

    _text_field: tuple[bytes, bytes] | None = None  # what `_plain` puts around any quoted text, if that is all it does

    def __init__(self, envelope: Envelope, index: int, prompt: list[int], *, scored: bool) -> None:
        self._envelope = envelope
        self._index = index
        self._prompt = prompt
        self._detailed = scored or envelope.token_ids  # then even a token without text has something to report
        self._count = 0
        self._opened = False
        self._head = b""  # a plain chunk, up to the route's own field; set once the first chunk is out

    @abstractmethod
    def _fields(self, steps: Sequence[Step], *, streamed: bool) -> Json | None:
        """The route's own fields of a choice, or None if these steps show nothing."""

    @abstractmethod
    def _plain(self, text: str) -> bytes | None:
        """A shortcut for a step of text alone: its field as JSON, b"" for no chunk, or None for the long way."""

    def echo(self, scores: list[Score]) -> None:
        """Takes the prompt's scores, which come before any step, and only if the work asked for them."""
        raise TypeError(f"{type(self).__name__} can't echo a prompt")

    def chunk(self, step: Step) -> bytes:
        """Its event, which is empty if there is nothing to say."""
        self._count += step.token is not None
        envelope = self._envelope
        if self._head and step.finish is None and (field := self._plain(step.text)) is not None:
            if not field:
                return b""
            if not envelope.running_usage:
                return self._head + field + envelope.tail
            return self._head + field + _USAGE_TAIL % (len(self._prompt), self._count, len(self._prompt) + self._count)
        choice = self._choice([step], streamed=True)
        if choice is None:
            return b""
        if not self._head and not self._detailed:
            self._head = _HEAD % (orjson.dumps(envelope.fields)[:-1], self._index)
        return envelope.event([choice], usage(len(self._prompt), self._count) if envelope.running_usage else None)

    def around_text(self) -> tuple[bytes, bytes] | None:
        """What goes before and after a quoted text to make its chunk, if no chunk depends on those before it."""
        if not self._head or self._envelope.running_usage or not self._text_field:
            return None
        return self._head + self._text_field[0], self._text_field[1] + self._envelope.tail

    def whole(self, steps: Sequence[Step]) -> Json | None:
        return self._choice(steps, streamed=False)

    def _choice(self, steps: Sequence[Step], *, streamed: bool) -> Json | None:
        fields = self._fields(steps, streamed=streamed)
        if fields is None:
            return None
        last = steps[-1]
        choice = {"index": self._index, "finish_reason": last.finish, **fields}
        if last.finish:
            choice["stop_reason"] = last.stop_reason
        if self._envelope.token_ids:
            choice["token_ids"] = [step.token.id for step in steps if step.token]
            if not self._opened:
                choice["prompt_token_ids"] = self._prompt
        self._opened = True
        return choice
