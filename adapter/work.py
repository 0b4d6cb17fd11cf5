"""What a request asks of the ranks. It holds all that a rank needs to start the request, or to resume it."""

import json
from typing import Annotated

from msgspec import Meta, Struct

from adapter.abilities import Ability
from adapter.roles import IMAGE_STAGES, TEXT_STAGES, Stage
from adapter.vision import PromptPicture

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[int, Meta(gt=0, lt=2**31)]
Seed = Annotated[int, Meta(ge=0)]  # below 2**64

MAX_FPS = 120
OPENING_TOKENS = 16  # an output has reasoning only if it opens it within this many tokens


class ThinkingBudget(Struct, frozen=True, omit_defaults=True):
    """If the output is still reasoning when it is `length` tokens long, `end_tokens` are forced on it."""

    length: Count
    start: str  # the output reasons if it begins with this; empty if the prompt has opened the reasoning
    end: str  # and until it has this
    end_tokens: Annotated[list[Count], Meta(min_length=1)]

    def may_force(self, index: int) -> bool:
        """Whether the token at this index of the output may be a forced one, unless a grammar puts that off."""
        return self.length <= index < max(self.length, OPENING_TOKENS) + len(self.end_tokens)


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How to pick each token. The noise is a function of `seed` and the token's place in the output."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: Count = 0  # 0 keeps every token
    min_p: float = 0.0
    seed: Seed = 0
    presence_penalty: float = 0.0  # these two count the output alone
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this one counts the prompt too
    logit_bias: dict[Count, float] = {}
    min_tokens: Count = 0  # no stop token is picked before the output is this long
    logprobs: Count | None = None  # score each token, beside this many of the likeliest
    grammar: str | None = None  # in llguidance's format; it covers the whole output
    grammar_prefix: str = ""  # text at the end of the prompt, which the grammar reads before the output
    allowed_tokens: bytes | None = None  # a bit for each token, lowest bit first, which is 1 if it may be picked
    bad_words: list[Annotated[list[Count], Meta(min_length=1)]] = []  # the output never holds one of these sequences
    thinking_budget: ThinkingBudget | None = None


class TextWork(Struct, frozen=True, tag="text", omit_defaults=True):
    prompt: Annotated[list[Count], Meta(min_length=1)]
    max_tokens: Positive  # of the whole output, `output` included
    output: list[Count] = []  # sampled elsewhere, before this rank took over
    stop_tokens: list[Count] = []  # one of these ends the output, and is its last token
    sampling: Sampling = Sampling()
    cache_salt: str = ""
    prompt_logprobs: Count | None = None  # score the prompt, beside this many of the likeliest
    embed: bool = False  # give the prompt's embedding in place of an output
    second_text: Count = 0  # for a cross-encoder, where in the prompt the tokens of type 1 begin
    lora: str = ""  # the digest of an adapter; only a rank whose catalog has it may get the work
    pictures: list[PromptPicture] = []  # in their order in the prompt

    @property
    def prefix_salt(self) -> str:
        """All that the cached prefixes depend on, apart from their tokens. No tenant's salt is a list of three."""
        return json.dumps(["lora", self.lora, self.cache_salt]) if self.lora else self.cache_salt

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages still to run. Prefill yields one token itself."""
        return TEXT_STAGES[:1] if self.embed or self.max_tokens - len(self.output) == 1 else TEXT_STAGES

    @property
    def needs(self) -> tuple[Ability, ...]:
        """What a rank must declare to get this work."""
        sampling = self.sampling
        asked = {
            Ability.ALLOWED_TOKEN_IDS: sampling.allowed_tokens,
            Ability.BAD_WORDS: sampling.bad_words,
            Ability.GRAMMAR_PREFIX: sampling.grammar_prefix,
            Ability.LORA: self.lora,
            Ability.PICTURES: self.pictures,
            Ability.THINKING_TOKEN_BUDGET: sampling.thinking_budget,
        }
        return tuple(ability for ability, value in asked.items() if value)


class Clip(Struct, frozen=True, omit_defaults=True):
    """What makes an image's work a video's."""

    frames: Positive
    fps: Annotated[float, Meta(gt=0, le=MAX_FPS)]
    quality: Annotated[int, Meta(ge=0, le=100)] = 85  # of the compressed file


class ImageWork(Struct, frozen=True, tag="image", omit_defaults=True):
    """One image or video. A field that is None takes the pipeline's own default."""

    prompt: str
    width: Positive
    height: Positive
    steps: Positive
    seed: Seed
    negative_prompt: str | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    image: bytes | None = None  # an edit's picture: height x width x RGB
    mask: bytes | None = None  # height x width; 255 marks what to repaint
    strength: float | None = None
    previews: Count = 0  # how many to give while denoising
    checkpoint: bytes | None = None  # where an earlier attempt's denoising stood
    latents: bytes | None = None  # a preview's; the work is then only to decode them
    lora: str = ""  # as in `TextWork`
    clip: Clip | None = None
    guidance_scale_2: float | None = None  # for the second of two denoisers

    @property
    def frames(self) -> int | None:
        return self.clip.frames if self.clip else None

    @property
    def stages(self) -> tuple[Stage, ...]:
        if self.latents is not None:
            return (Stage.VAE,)
        return IMAGE_STAGES if self.image is None else (Stage.VAE_ENCODE, *IMAGE_STAGES)

    @property
    def needs(self) -> tuple[Ability, ...]:
        asked = {Ability.LORA: self.lora, Ability.VIDEOS: self.clip}
        return tuple(ability for ability, value in asked.items() if value)


Work = TextWork | ImageWork
