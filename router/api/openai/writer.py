"""What the replies of completions and chat have in common."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import orjson
from aiohttp import web

from adapter.results import Score
from adapter.version import VERSION
from router.api.body import json_reply
from router.api.generation import Events, Generation, StreamWriter
from router.api.openai.text_body import StreamOptions, TextBody
from router.api.sse import data_error
from router.errors import ApiError
from router.generate.events import Delta, Scored, Usage

Json = dict[str, Any]


def finite(logprob: float) -> float:
    """JSON has no minus infinity. This is OpenAI's stand-in."""
    return logprob if logprob > -9999.0 else -9999.0


class ChoiceWriter(ABC):
    """Writes one choice: for a stream's chunk from each delta, or for a whole reply from all of them."""

    def __init__(self, body: TextBody, prompt: list[int], *, scored: bool) -> None:
        self.reply_fields: Json = {}  # what it adds to a whole reply, beside the choices
        self._token_ids = body.return_token_ids
        self._prompt, self._prompt_top = prompt, body.prompt_logprobs
        self._per_token = scored or self._token_ids  # then a token without text gets a chunk too
        self._started = False

    @abstractmethod
    def _fields(self, deltas: Sequence[Delta], *, streamed: bool) -> Json | None:
        """The route's own fields of a choice, or None if these deltas have nothing to send."""

    @abstractmethod
    def score_prompt(self, scores: list[Score]) -> None:
        """Takes the prompt's scores, which come before any delta, and only if the work asked for them."""

    def write(self, deltas: Sequence[Delta], *, streamed: bool) -> Json | None:
        fields = self._fields(deltas, streamed=streamed)
        if fields is None:
            return None
        last = deltas[-1]
        choice = {"index": last.choice, "finish_reason": last.finish, **fields}
        if last.finish:
            choice["stop_reason"] = last.stop_reason
        if self._token_ids:
            choice["token_ids"] = [delta.token.id for delta in deltas if delta.token]
            if not self._started:
                choice["prompt_token_ids"] = self._prompt
        self._started = True
        return choice


class ReplyWriter(StreamWriter):
    """Puts the choices into a reply, or into its chunks."""

    def __init__(
        self, id: str, kind: str, model: str, body: TextBody, generation: Generation, writers: Sequence[ChoiceWriter]
    ) -> None:
        self._names: Json = {"id": id, "object": kind, "created": int(time.time()), "model": model}
        self._generation, self._writers, self._streamed = generation, writers, body.stream
        options = body.stream_options or StreamOptions()
        self._running_usage = bool(options.continuous_usage_stats)
        self._final_usage = bool(options.include_usage) or self._running_usage
        self._counts = [0] * len(writers)  # of the tokens that have been written

    def _fields(self, choice: int) -> Json:
        """They name the weights that this choice's latest result came from."""
        request = self._generation.requests[choice]
        if request.fingerprint:  # it has none between losing its weights and the next result
            self._names["system_fingerprint"] = _system_fingerprint(
                request.fingerprint, request.model.card_id, request.version
            )
        return self._names

    async def respond(self, http: web.Request) -> web.StreamResponse:
        if self._streamed:
            return await self._generation.stream(http, self)
        return json_reply(await self._generation.whole(self._whole), self._generation.headers())

    def delta(self, delta: Delta) -> bytes:
        index = delta.choice
        self._counts[index] += delta.token is not None
        if (choice := self._writers[index].write([delta], streamed=True)) is None:
            return b""
        prompt = self._generation.choices[index].work.prompt
        return self._chunk([choice], _counts(len(prompt), self._counts[index]) if self._running_usage else None)

    def scored(self, scored: Scored) -> bytes:
        self._writers[scored.choice].score_prompt(scored.scores)
        return self.delta(Delta(scored.choice, None, ()))

    async def end(self, usage: Usage) -> bytes:
        return (self._chunk([], _usage(usage)) if self._final_usage else b"") + b"data: [DONE]\n\n"

    def error(self, error: ApiError) -> bytes:
        return data_error(error)

    def _chunk(self, choices: list[Json], counts: Json | None) -> bytes:
        tail = {"usage": counts} if self._final_usage else {}
        return b"data: %b\n\n" % orjson.dumps(
            {**self._fields(choices[0]["index"] if choices else 0), "choices": choices, **tail}
        )

    def _whole(self, events: list[Events], usage: Usage) -> bytes:
        choices = []
        for writer, own in zip(self._writers, events, strict=True):
            if isinstance(own[0], Scored):
                writer.score_prompt(own[0].scores)
            deltas = [event for event in own if isinstance(event, Delta)]
            own.clear()  # freed a choice at a time, as the reply grows
            # One call of orjson for a whole batch would hold the GIL for too long.
            choices.append(orjson.Fragment(orjson.dumps(writer.write(deltas, streamed=False))))
        fields = self._fields(0) | self._writers[0].reply_fields
        return orjson.dumps({**fields, "choices": choices, "usage": _usage(usage)})


@lru_cache(maxsize=256)
def _system_fingerprint(weights: str, card_id: str, version: str) -> str:
    """It changes with Baton's version, the weights, their quantization, the tokenizer and the chat template."""
    digest = hashlib.sha256(f"{weights} {card_id}".encode())
    return f"baton-{VERSION}-{digest.hexdigest()[:8]}{version and '-'}{version}"


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _usage(usage: Usage) -> Json:
    counts = _counts(usage.prompt, usage.output) | {"prompt_tokens_details": {"cached_tokens": usage.cached}}
    return counts | {"completion_tokens_details": {"reasoning_tokens": usage.reasoning}} if usage.reasoning else counts
