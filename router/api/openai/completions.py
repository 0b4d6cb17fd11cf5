"""/v1/completions."""

from collections.abc import Sequence
from typing import ClassVar

from aiohttp import web
from msgspec import structs

from adapter.results import Score
from router import limits
from router.api.backend import BACKEND
from router.api.body import Unsupported, read_body
from router.api.client import client_of
from router.api.generation import Generation
from router.api.openai.prompt_logprobs import prompt_logprobs
from router.api.openai.structured_output import constraint_of
from router.api.openai.text_body import TextBody
from router.api.openai.writer import ChoiceWriter, Json, ReplyWriter, finite
from router.api.openapi import takes
from router.errors import invalid
from router.generate.choice import Choice, Stops
from router.generate.detokenizer import Detokenizer
from router.generate.events import Delta, Text
from router.generate.grammar import CheckedGrammar, completion_grammar
from router.generate.options import TopLogprobs
from router.generate.text_model import Prompts, TextModel, split_prompts
from router.generate.vocabulary import Vocabulary
from router.ids import new_id

_DEFAULT_LENGTH = 16


class CompletionBody(TextBody, kw_only=True):
    unsupported: ClassVar[Unsupported] = TextBody.unsupported | {"suffix": ("",)}

    prompt: Prompts
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.thinking_token_budget not in (None, -1):
            problem = "needs a chat template to tell where the reasoning is. Use /v1/chat/completions."
            raise invalid("thinking_token_budget", problem, "unsupported_parameter")

    @property
    def echoed_logprobs(self) -> int | None:
        return self.logprobs if self.echo else None


@takes(CompletionBody)
async def complete(http: web.Request) -> web.StreamResponse:
    backend = http.app[BACKEND]
    body, client, id = await read_body(http, CompletionBody), client_of(http), f"cmpl-{new_id()}"
    model = backend.find(client, body.model, "text", cache_key=body.prompt_cache_key)
    backend.check_room(client, model, body.priority)
    text_model, grammar = await backend.text_model(model), None
    if answer := constraint_of(body):
        check = backend.check_grammar
        grammar = await backend.grammar_pool.admit(client, completion_grammar, check, text_model, answer)
    pool = backend.pool_for(client)
    choices, writers = await pool.admit(client, _choices, body, text_model, model.max_tokens, grammar)
    generation = Generation(backend, client, model, id, body, choices, grammar)
    return await ReplyWriter(id, "text_completion", model.name, body, generation, writers).respond(http)


def _choices(
    body: CompletionBody, model: TextModel, limit: int, grammar: CheckedGrammar | None
) -> tuple[list[Choice], list[ChoiceWriter]]:
    given = split_prompts(body.prompt, "prompt")
    if len(given) * body.n > limits.SEQUENCES:
        raise invalid("n", f"asks for {len(given) * body.n} choices in all, and the limit is {limits.SEQUENCES}.")
    special, truncation = body.add_special_tokens, body.truncation(limit)
    prompts = model.batch_ids(given, "prompt", limit=limit, special=special, truncation=truncation, copies=body.n)
    works = body.works(
        model,
        prompts,
        limit=limit,
        default_length=_DEFAULT_LENGTH,
        grammar=grammar.source if grammar else None,
        logprobs=body.logprobs,
    )
    if tops := [top for top in (body.echoed_logprobs, body.prompt_logprobs) if top is not None]:
        works = [structs.replace(work, prompt_logprobs=max(tops)) for work in works]
    body.check_scores(works, "logprobs" if body.prompt_logprobs is None else "prompt_logprobs")
    vocabulary = model.vocabulary
    hidden = vocabulary.special if body.skip_special_tokens else frozenset()
    writers: list[ChoiceWriter] = []
    for prompt, ids in zip(given, prompts, strict=True):
        echoed = ""
        if body.echo and isinstance(prompt, str) and not (truncation and len(ids) == truncation.tokens):
            echoed = prompt
        elif body.echo:
            echoed = vocabulary.decode([id for id in ids if id not in hidden])
        writers += [CompletionWriter(body, ids, echoed, vocabulary) for _ in range(body.n)]
    stops = Stops(body, works[0])
    choices = [Choice(*each, stops, Detokenizer(vocabulary, hidden, fresh=False)) for each in enumerate(works)]
    return choices, writers


class CompletionWriter(ChoiceWriter):
    def __init__(self, body: CompletionBody, prompt: list[int], echoed: str, vocabulary: Vocabulary) -> None:
        self._scored = body.logprobs is not None
        super().__init__(body, prompt, scored=self._scored)
        self._vocabulary = vocabulary
        self._echoed_top = body.echoed_logprobs
        self._prompt_fields: Json = {}
        self._echoed = echoed  # the prompt's text, cleared once it has been written
        self._rows: list[tuple[int, Score | None, int]] = []  # (token, score, text offset) of the echoed prompt
        self._offset = len(echoed)
        self._detokenizer = Detokenizer(vocabulary, frozenset(), fresh=False)  # for offsets, which ignore stop strings

    def score_prompt(self, scores: list[Score]) -> None:
        if (top := self._prompt_top) is not None:
            self._prompt_fields["prompt_logprobs"] = prompt_logprobs(self._prompt, scores, top, self._vocabulary)
        if self._echoed_top is not None:
            self._echo(scores)

    def _echo(self, scores: list[Score]) -> None:
        shown = {id for id in self._vocabulary.special & set(self._prompt) if self._vocabulary.name(id) in self._echoed}
        detokenizer = Detokenizer(self._vocabulary, self._vocabulary.special - shown, fresh=True)
        offset = 0
        for id, score in zip(self._prompt, [None, *scores], strict=True):
            self._rows.append((id, score, min(offset, len(self._echoed))))
            offset += len(detokenizer.push(id))

    def _fields(self, deltas: Sequence[Delta], *, streamed: bool) -> Json | None:
        texts = [part.text for delta in deltas for part in delta.parts if isinstance(part, Text)]
        text, self._echoed = self._echoed + "".join(texts), ""
        if not self._scored:
            has_news = text or deltas[-1].finish or self._per_token
            return {"text": text, "logprobs": None, **self._prompt_fields} if has_news else None
        rows, self._rows = self._rows, []
        for delta in deltas:
            if delta.token:
                rows.append((delta.token.id, delta.token.score, self._offset))
                self._offset += len(self._detokenizer.push(delta.token.id))
        logprobs = {
            "tokens": [self._label(id) for id, _, _ in rows],
            "token_logprobs": [score and finite(score.logprob) for _, score, _ in rows],
            "top_logprobs": [score and self._top(id, score) for id, score, _ in rows],
            "text_offset": [offset for _, _, offset in rows],
        }
        return {"text": text, "logprobs": logprobs, **self._prompt_fields}

    def _top(self, id: int, score: Score) -> dict[str, float]:
        """The top tokens and the sampled one. Of two with the same text the likelier stays, as eval harnesses need."""
        top: dict[str, float] = {}
        for other, logprob in [*score.top[: self._echoed_top], (id, score.logprob)]:
            top.setdefault(self._label(other), finite(logprob))
        return top

    def _label(self, id: int) -> str:
        piece = self._vocabulary.piece(id)
        return piece if isinstance(piece, str) else "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
