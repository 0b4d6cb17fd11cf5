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

    def event(self, choices: list[Json], counts: Json | None = None) -> bytes:
        tail = {"usage": counts} if self.final_usage else {}
        return b"data: %b\n\n" % orjson.dumps({**self.fields, "choices": choices, **tail})


class Writer(ABC):
    """Writes one choice: as a chunk for each step, or whole."""

    def __init__(self, envelope: Envelope, index: int, prompt: list[int], *, scored: bool) -> None:
        self._envelope = envelope
        self._index = index
        self._prompt = prompt
        self._detailed = scored or envelope.token_ids  # then even a token without text has something to report
        self._count = 0
        self._opened = False

    @abstractmethod
    def _fields(self, steps: Sequence[Step], *, streamed: bool) -> Json | None:
        """The route's own fields of a choice, or None if these steps show nothing."""

    def echo(self, scores: list[Score]) -> None:
        """Takes the prompt's scores, which come before any step, and only if the work asked for them."""
        raise TypeError(f"{type(self).__name__} can't echo a prompt")

    def chunk(self, step: Step) -> bytes:
        """Its event, which is empty if there is nothing to say."""
        self._count += step.token is not None
        choice = self._choice([step], streamed=True)
        if choice is None:
            return b""
        counts = usage(len(self._prompt), self._count) if self._envelope.running_usage else None
        return self._envelope.event([choice], counts)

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
