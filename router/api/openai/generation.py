"""Runs the choices of a text request, and answers with a stream or with one reply."""

import asyncio
from dataclasses import dataclass, field
from functools import partial

import orjson
from aiohttp import web

from adapter.results import PromptScores, Result, Score, Token
from adapter.work import TextWork
from router.api.backend import BACKEND
from router.api.body import json_reply
from router.api.openai.text_body import TextBody
from router.api.openai.writer import Envelope, Json, Step, Writer, usage
from router.api.origin import origin_of
from router.api.sse import EventStream
from router.api.submission import route_header, submitted
from router.errors import failure
from router.generate.choice import Choice
from router.generate.detokenizer import Detokenizer
from router.generate.stops import StopScanner
from router.generate.vocabulary import Vocabulary
from router.request import End, Model, Outcome, Request

_INLINE_ENTRIES = 2048  # tokens and logprobs that are quicker to write than to hand to a thread


@dataclass(slots=True)
class Strand:
    """One choice, from its work to its writer."""

    work: TextWork
    choice: Choice
    writer: Writer
    request: Request = field(init=False)
    steps: list[Step] = field(default_factory=list)  # these two are kept only for a whole reply
    scores: list[Score] | None = None
    ended: bool = False


def make_strands(
    body: TextBody,
    works: list[TextWork],
    writers: list[Writer],
    vocabulary: Vocabulary,
    *,
    hidden: frozenset[int],
    fresh: bool,
) -> list[Strand]:
    strings, keep = body.stop_strings(), body.include_stop_str_in_output
    strands = []
    for work, writer in zip(works, writers, strict=True):
        scanner = StopScanner(strings, keep=keep) if strings else None
        choice = Choice(work, Detokenizer(vocabulary, hidden, fresh=fresh), scanner, keep, body.stop_token_ids)
        strands.append(Strand(work, choice, writer))
    return strands


Item = tuple[Strand, Step | PromptScores | End] | Exception


class Generation:
    def __init__(
        self, http: web.Request, model: Model, body: TextBody, envelope: Envelope, strands: list[Strand]
    ) -> None:
        self._backend = http.app[BACKEND]
        self._body = body
        self._envelope = envelope
        self._strands = strands
        self._mute = body.output_limit()[1] == 0
        self._running = len(strands)
        for place, strand in enumerate(strands):
            deliver = partial(self._deliver, strand)
            strand.request = Request(
                f"{envelope.id}-{place}", model, strand.work, deliver, body.priority, origin_of(http)
            )
        self._requests = [strand.request for strand in strands]
        self._stream: EventStream[Item] | None = None
        if body.stream:
            self._stream = self._backend.stream(http, self._requests)
        else:
            self._over: asyncio.Queue[Exception | None] = asyncio.Queue()  # tells a whole reply how it went

    async def respond(self) -> web.StreamResponse:
        if self._stream is not None:
            return await self._stream.serve(partial(self._send_events, self._stream))
        with submitted(self._backend.gateway, self._requests):
            if error := await self._over.get():
                raise error
        lane = self._backend.small if (entries := self._entries()) < 32 * _INLINE_ENTRIES else self._backend.large
        reply = self._whole() if entries < _INLINE_ENTRIES else await lane.run(self._whole)
        return json_reply(reply, route_header(self._requests))

    def _deliver(self, strand: Strand, result: Result | End) -> None:
        """Text is made here, so that a stop string ends the work even if nobody reads."""
        try:
            match result:
                case Token():
                    self._on_token(strand, result)
                case PromptScores() if self._stream is None:
                    strand.scores = result.scores
                case PromptScores() if self._stream is not None:
                    self._stream.put((strand, result))
                case End():
                    self._on_end(strand, result)
        except Exception as error:  # the gateway must not see it, so the handler reports it
            self._fail(error)

    def _on_token(self, strand: Strand, token: Token) -> None:
        choice = strand.choice
        if choice.finish or self._mute:
            return
        self._record(strand, Step(token, choice.advance(token.id), choice.finish, choice.stop_reason))
        if isinstance(choice.stop_reason, str):
            asyncio.get_running_loop().call_soon(self._stop, strand)  # the gateway is in the middle of a call

    def _on_end(self, strand: Strand, end: End) -> None:
        if strand.choice.finish is None:
            if end.outcome not in (Outcome.STOP, Outcome.LENGTH):
                raise failure(end.outcome, end.message)
            text = strand.choice.end("length" if self._mute else end.outcome.value)
            self._record(strand, Step(None, text, strand.choice.finish))
        self._end(strand)

    def _record(self, strand: Strand, step: Step) -> None:
        if self._stream is None:
            strand.steps.append(step)
        else:
            self._stream.put((strand, step))

    def _stop(self, strand: Strand) -> None:
        self._backend.gateway.close(strand.request, Outcome.STOP)
        self._end(strand)

    def _end(self, strand: Strand) -> None:
        if strand.ended:
            return
        strand.ended = True
        self._running -= 1
        if self._running:
            return
        if self._stream is None:
            self._over.put_nowait(None)
        else:
            self._stream.put((strand, End(Outcome.STOP)))

    def _fail(self, error: Exception) -> None:
        if self._stream is None:
            self._over.put_nowait(error)
        else:
            self._stream.put(error)
            # The handler may be stuck behind a slow reader, while the other choices run on for nothing.
            for request in self._requests:
                asyncio.get_running_loop().call_soon(self._backend.gateway.close, request, Outcome.CANCELLED)

    async def _send_events(self, stream: EventStream[Item]) -> None:
        with submitted(self._backend.gateway, self._requests):
            while True:
                item = await stream.next()
                if isinstance(item, Exception):
                    raise item
                strand, news = item
                if isinstance(news, End):
                    break
                if isinstance(news, PromptScores):
                    await stream.send(await self._backend.large.run(_echo_chunk, strand.writer, news.scores))
                else:
                    await stream.send(strand.writer.chunk(news))
        totals = self._envelope.event([], self._usage()) if self._envelope.final_usage else b""
        await stream.finish(totals + b"data: [DONE]\n\n")

    def _usage(self) -> Json:
        n = self._body.n
        by_prompt = [self._strands[start : start + n] for start in range(0, len(self._strands), n)]
        prompt = sum(len(strands[0].work.prompt) for strands in by_prompt)  # once, however many choices it has
        # Later choices hit the blocks that the first one computed, which saved this request nothing.
        cached = sum(min(strand.request.cached_tokens for strand in strands) for strands in by_prompt)
        return usage(prompt, sum(strand.choice.count for strand in self._strands), cached)

    def _entries(self) -> int:
        each = 1 + (self._strands[0].work.sampling.logprobs or 0)
        return each * sum(len(strand.steps) + len(strand.scores or ()) for strand in self._strands)

    def _whole(self) -> bytes:
        choices = []
        for strand in self._strands:
            if strand.scores is not None:
                strand.writer.echo(strand.scores)
            # One call of orjson for a whole batch would hold the GIL for too long.
            choices.append(orjson.Fragment(orjson.dumps(strand.writer.whole(strand.steps))))
        return orjson.dumps({**self._envelope.fields, "choices": choices, "usage": self._usage()})


def _echo_chunk(writer: Writer, scores: list[Score]) -> bytes:
    writer.echo(scores)
    return writer.chunk(Step(None, ""))
