"""How a text request samples and stops, and the work that this makes for the ranks."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, structs

from adapter.work import Count, Sampling, TextWork, ThinkingBudget
from router import limits
from router.errors import invalid
from router.generate.seeds import seeds
from router.generate.text_model import TextModel
from router.generate.token_rules import allowed_tokens, bad_sequences
from router.generate.truncation import KeptTokens, Side, Truncation

Priority = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
Salt = Annotated[str, Meta(max_length=limits.SALT_LENGTH)]
TopLogprobs = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(max_length=limits.STOP_LENGTH)]
BadWord = Annotated[str, Meta(min_length=1, max_length=limits.BAD_WORD_LENGTH)]
Bias = Annotated[float, Meta(ge=-100, le=100)]

_NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
_MIN_TEMPERATURE = 1e-5  # dividing logits by less can overflow


class TextOptions(Struct, kw_only=True):
    """Each API's body extends this, so all of them take these fields."""

    clips_output: ClassVar[bool] = False  # an output limit that doesn't fit beside the prompt is lowered, not refused

    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] = 1
    max_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[str, Bias], Meta(max_length=limits.BIASED_TOKENS)] = {}
    allowed_token_ids: Annotated[list[int], Meta(min_length=1, max_length=limits.ALLOWED_TOKENS)] | None = None
    bad_words: Annotated[list[BadWord], Meta(max_length=limits.BAD_WORDS)] = []
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=limits.STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.STOP_TOKENS)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: Side = "left"
    thinking_token_budget: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None  # -1 is no limit
    cache_salt: Salt = ""
    prompt_cache_key: Any = None  # a string keeps a conversation on one version of the model; the rest is ignored
    priority: Priority = 0
    stream: bool = False

    def output_limit(self) -> tuple[str, int | None]:
        """The field that bounds the output, and its value."""
        return "max_tokens", self.max_tokens

    def truncation(self, limit: int) -> Truncation | None:
        length = None if self.clips_output else self.output_limit()[1]
        reserved = max(length or 1, self.min_tokens)
        return Truncation.of(self.truncate_prompt_tokens, self.truncation_side, limit=limit, reserved=reserved)

    def works(
        self,
        model: TextModel,
        prompts: list[list[int]],
        *,
        limit: int,
        default_length: int,
        grammar: str | None,
        logprobs: int | None,
        grammar_prefix: str = "",
        thinking_budget: ThinkingBudget | None = None,
    ) -> list[TextWork]:
        """`n` works for each prompt, in the order of the reply's choices."""
        if not model.card.generates:
            raise invalid("model", "generates no text. Use /v1/embeddings or /v1/rerank.")
        stop_tokens = self._stop_tokens(model, grammar)
        sampling = self._sampling(model, grammar, logprobs, stop_tokens)
        choice_seeds, works = list(seeds(self.seed, self.n)), []
        for prompt in prompts:
            length = self._length(len(prompt), limit, default_length)
            # A budget that can't run out is left off, so that any rank can take the work.
            budget = thinking_budget if thinking_budget and thinking_budget.length < length else None
            for seed in choice_seeds:
                own = structs.replace(sampling, seed=seed, grammar_prefix=grammar_prefix, thinking_budget=budget)
                works.append(TextWork(prompt, length, [], stop_tokens, own, self.cache_salt))
        return works

    def check_scores(self, works: list[TextWork], param: str) -> None:
        """Counts the scores that the router is certain to hold. `Generation` counts the rest as they come."""
        count = 0
        for work in works:
            if work.prompt_logprobs is not None:
                count += len(work.prompt) * (work.prompt_logprobs + 1)
            if work.sampling.logprobs is not None and not self.stream:
                count += (work.max_tokens if self.ignore_eos else self.min_tokens) * (work.sampling.logprobs + 1)
        if count > limits.SCORES:
            problem = f"asks for {count} log-probabilities, and the limit is {limits.SCORES}. Send several requests."
            raise invalid(param, problem)

    def _length(self, prompt: int, limit: int, default: int) -> int:
        param, length = self.output_limit()
        if length is None:
            length = min(max(default, self.min_tokens), limit - prompt)
        elif self.clips_output:
            length = min(length, limit - prompt)
        elif prompt + length > limit:
            problem = (
                f"is {length} and the prompt has {prompt} tokens, {prompt + length} in all, but the maximum context "
                f"length is {limit} tokens. Ask for at most {limit - prompt}, or shorten the prompt."
            )
            raise invalid(param, problem, "context_length_exceeded")
        if self.min_tokens > length:
            raise invalid("min_tokens", f"is {self.min_tokens}, but the output is limited to {length} tokens.")
        return max(length, 1)  # prefill always samples a token; with max_tokens=0 the router drops it

    def _stop_tokens(self, model: TextModel, grammar: str | None) -> list[int]:
        model.vocabulary.check(self.stop_token_ids, "stop_token_ids")
        # A grammar that is complete allows nothing but an end token, so it overrides `ignore_eos`.
        ends = [] if self.ignore_eos and grammar is None else model.card.stop_tokens
        tokens = list(dict.fromkeys([*ends, *self.stop_token_ids]))
        if grammar is not None and not tokens:
            raise invalid("stop_token_ids", "is required for structured output, as this model names no end token.")
        return tokens

    def _sampling(
        self, model: TextModel, grammar: str | None, logprobs: int | None, stop_tokens: list[int]
    ) -> Sampling:
        values: dict[str, Any] = {}
        for name, neutral in _NEUTRAL.items():
            given = getattr(self, name)
            values[name] = model.card.sampling_defaults.get(name, neutral) if given is None else given
        values["top_k"] = max(int(values["top_k"]), 0)
        if values["temperature"] < _MIN_TEMPERATURE or values["top_p"] == 0:
            values.update(temperature=0.0, top_p=1.0)
        try:
            bias = {int(token): value for token, value in self.logit_bias.items()}
        except ValueError:
            raise invalid("logit_bias", 'must have token ids as its keys, as in {"504": -100}.') from None
        model.vocabulary.check(list(bias), "logit_bias")
        if self.allowed_token_ids:
            ends = stop_tokens if grammar else []  # a grammar that is complete allows nothing else
            values["allowed_tokens"] = allowed_tokens(self.allowed_token_ids + ends, model)
        values["bad_words"] = bad_sequences(self.bad_words, model.vocabulary)
        return Sampling(**values, logit_bias=bias, min_tokens=self.min_tokens, logprobs=logprobs, grammar=grammar)
