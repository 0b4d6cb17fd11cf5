"""What the two text routes' replies have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import orjson
from msgspec import Struct

from adapter.results import Score, Token
from router.api.openai.text_body import StreamOptions, TextBody
from router.ids import new_id

Json = dict[str, Any]


class TextDelta(Struct, frozen=True):
    """A token, with the text that becomes safe to send once it has arrived."""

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
    """The top-level fields of a reply, which each of its chunks repeats."""

    def __init__(self, prefix: str, kind: str, model: str, body: TextBody) -> None:
        self.id = f"{prefix}-{new_id()}"
        self.fields: Json = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        options = (body.stream and body.stream_options) or StreamOptions()
        self.running_usage = bool(options.continuous_usage_stats)
        self.final_usage = bool(options.include_usage) or self.running_usage
        self.token_ids = body.return_token_ids

    def event(self, choices: list[Json], counts: Json | None = None) -> bytes:
        tail = {"usage": counts} if self.final_usage else {}
        return b"data: %b\n\n" % orjson.dumps({**self.fields, "choices": choices, **tail})


class Writer(ABC):
    """Writes one choice: as a stream's chunk for each delta, or as part of a whole reply."""

    def __init__(self, envelope: Envelope, index: int, prompt: list[int], *, scored: bool) -> None:
        self._envelope = envelope
        self._index = index
        self._prompt = prompt
        self._per_token = scored or envelope.token_ids  # then a token without text gets a chunk too
        self._count = 0
        self._started = False

    @abstractmethod
    def _fields(self, deltas: Sequence[TextDelta], *, streamed: bool) -> Json | None:
        """The route's own fields of a choice, or None if these deltas have nothing to send."""

    def echo(self, scores: list[Score]) -> None:
        """Takes the prompt's scores, which come before any delta, and only if the work asked for them."""
        raise TypeError(f"{type(self).__name__} can't echo a prompt")

    def chunk(self, delta: TextDelta) -> bytes:
        """The delta's server-sent event, or no bytes if there is nothing to send."""
        self._count += delta.token is not None
        choice = self._choice([delta], streamed=True)
        if choice is None:
            return b""
        counts = usage(len(self._prompt), self._count) if self._envelope.running_usage else None
        return self._envelope.event([choice], counts)

    def whole(self, deltas: Sequence[TextDelta]) -> Json | None:
        return self._choice(deltas, streamed=False)

    def _choice(self, deltas: Sequence[TextDelta], *, streamed: bool) -> Json | None:
        fields = self._fields(deltas, streamed=streamed)
        if fields is None:
            return None
        last = deltas[-1]
        choice = {"index": self._index, "finish_reason": last.finish, **fields}
        if last.finish:
            choice["stop_reason"] = last.stop_reason
        if self._envelope.token_ids:
            choice["token_ids"] = [delta.token.id for delta in deltas if delta.token]
            if not self._started:
                choice["prompt_token_ids"] = self._prompt
        self._started = True
        return choice
