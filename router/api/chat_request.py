"""The neutral chat request, into which chat completions, Responses and Messages are all translated."""

from msgspec import Struct, structs

from adapter.vision import PromptPicture
from adapter.work import ThinkingBudget
from router import limits
from router.api.backend import Backend
from router.api.client import Client
from router.api.generation import Generation
from router.errors import invalid
from router.generate.chat_prompt import Chat, ChatPrompt
from router.generate.choice import Choice, Stops
from router.generate.constraint import Constraint
from router.generate.detokenizer import Detokenizer
from router.generate.grammar import CheckedGrammar
from router.generate.options import TextOptions
from router.generate.picture_prompt import PicturePrompt
from router.generate.text_model import TextModel
from router.generate.vocabulary import Vocabulary
from router.request import Model


class PreparedChat(Struct):
    model: Model
    vocabulary: Vocabulary
    generation: Generation


class ChatRequest(Struct):
    options: TextOptions
    chat: Chat
    answer: Constraint | None = None
    logprobs: int | None = None
    add_special_tokens: bool = False  # a chat template writes its own
    prompt_logprobs: int | None = None

    async def prepare(self, backend: Backend, client: Client, id: str, weights: str | None = None) -> PreparedChat:
        """Renders and checks the request, short of submitting it. `weights` is as for `Backend.find`."""
        model = self._model(backend, client, weights)
        backend.check_room(client, model, self.options.priority)
        text_model, pool, grammar = await backend.text_model(model), backend.pool_for(client), None
        pictures = await backend.pictures.read(client, model, self.chat.messages)
        prompt, ids, placed = await pool.admit(client, self._prompt, text_model, model.max_tokens, pictures)
        if prompt.is_constrained(self.answer):
            grammar = await backend.grammar_pool.admit(client, prompt.grammar, backend.check_grammar, self.answer)
        choices = await pool.run(client, self._choices, id, text_model, model.max_tokens, prompt, ids, placed, grammar)
        generation = Generation(backend, client, model, id, self.options, choices, grammar)
        return PreparedChat(model, text_model.vocabulary, generation)

    async def count_tokens(self, backend: Backend, client: Client) -> int:
        """Of the prompt, which may be longer than the model's context."""
        model, pool = self._model(backend, client), backend.pool_for(client)
        text_model = await backend.text_model(model)
        pictures = await backend.pictures.read(client, model, self.chat.messages)
        return len((await pool.admit(client, self._prompt, text_model, limits.TOKENIZE_TOKENS, pictures))[1])

    def _model(self, backend: Backend, client: Client, weights: str | None = None) -> Model:
        options = self.options
        return backend.find(client, options.model, "text", weights=weights, cache_key=options.prompt_cache_key)

    def _prompt(
        self, model: TextModel, limit: int, pictures: PicturePrompt | None
    ) -> tuple[ChatPrompt, list[int], list[PromptPicture]]:
        prompt = ChatPrompt(model, self.chat, pictures)
        special, truncation = self.add_special_tokens, self.options.truncation(limit)
        given: str | list[int] = prompt.text
        placed: list[PromptPicture] = []
        if pictures:
            if truncation:
                raise invalid("truncate_prompt_tokens", "can't cut a prompt with pictures.", "unsupported_parameter")
            given, placed = pictures.tokenize(prompt.text, model.vocabulary, limit=limit, special=special)
        ids = model.prompt_ids(given, "messages", limit=limit, special=special, truncation=truncation)
        if (total := self.options.n * len(ids)) > limits.PROMPT_TOKENS:
            problem = f"makes {total} prompt tokens over all choices, and the limit is {limits.PROMPT_TOKENS}."
            raise invalid("n", problem)
        if (total := self.options.n * sum(len(picture.file) for picture in placed)) > limits.SENT_PICTURE_BYTES:
            problem = f"makes {total} bytes of pictures over all choices, and the limit is {limits.SENT_PICTURE_BYTES}."
            raise invalid("n", problem)
        return prompt, ids, placed

    def _choices(
        self,
        id: str,
        model: TextModel,
        limit: int,
        prompt: ChatPrompt,
        ids: list[int],
        pictures: list[PromptPicture],
        grammar: CheckedGrammar | None,
    ) -> list[Choice]:
        options, vocabulary, choices = self.options, model.vocabulary, []
        works = options.works(
            model,
            [ids],
            limit=limit,
            default_length=limit,
            grammar=grammar.source if grammar else None,
            grammar_prefix=grammar.prefix if grammar else "",
            logprobs=self.logprobs,
            thinking_budget=self._thinking_budget(prompt, vocabulary),
        )
        works = [structs.replace(work, pictures=pictures) for work in works]
        works[0] = structs.replace(works[0], prompt_logprobs=self.prompt_logprobs)  # all choices have one prompt
        options.check_scores(works, "logprobs" if self.prompt_logprobs is None else "prompt_logprobs")
        hidden = vocabulary.special - prompt.markers if options.skip_special_tokens else frozenset()
        stops = Stops(options, works[0])
        for index, work in enumerate(works):
            detokenizer = Detokenizer(vocabulary, hidden, fresh=not self.chat.continue_final_message)
            parser = prompt.parser(f"{id}-{index}", whole=not options.stream)
            choices.append(Choice(index, work, stops, detokenizer, parser))
        return choices

    def _thinking_budget(self, prompt: ChatPrompt, vocabulary: Vocabulary) -> ThinkingBudget | None:
        """The tags' own tokens are not taken from the budget."""
        tokens, tags = self.options.thinking_token_budget, prompt.reasoning
        if tokens is None or tokens < 0 or tags is None:
            return None
        start = "" if tags.is_open else tags.start.lstrip()
        start_tokens, end_tokens = (
            vocabulary.encode(tag, "thinking_token_budget", limit=len(tag), special=False) for tag in (start, tags.end)
        )
        return ThinkingBudget(tokens + len(start_tokens), start, tags.end, end_tokens)
