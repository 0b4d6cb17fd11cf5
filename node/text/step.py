"""What the text scheduler asks of the runner, and what it gets back. Steps run in the order they were scheduled."""

import math
from collections.abc import Sequence

from msgspec import Struct

from adapter.results import Embedding, Score, Token
from adapter.vision import PromptPicture
from adapter.work import TextWork
from node.cache.tables import State

NOT_FINITE = "The model gave NaN or infinite values. Check its weights, or serve it with --dtype float32."

Embeddings = list[bytes]  # of a picture, in pieces that each fit a chunk of a handoff


class Row(Struct):
    """One task's share of a step: a chunk of its prompt, or one token and the proposals that follow it."""

    task: str
    work: TextWork  # the task's output so far is `work.output`, then what this runner has sampled for it
    tokens: list[int]  # empty with overlap scheduling: feed the token that this runner sampled last for the task
    start: int  # the position of the first of them; the cache holds all before it
    tables: list[list[int]]  # for each section of the cache, the page of each block up to these tokens
    last: bool  # these tokens end the sequence: sample the next one, or embed
    states: list[State] = []  # for recurrent layers: the one at `start`, if any, and then those to write
    samples_only: bool = False  # feed nothing, and sample from the logits that were kept when the mask was late
    lora: int | None = None  # its adapter's slot
    proposed: int = 0  # this many of `tokens`, at the end, are proposals to verify
    depth: int = 0  # the most tokens to propose for the task's next row
    decodes: bool = True  # the task goes on after its first token, and on this rank
    pictures: list[tuple[PromptPicture, Embeddings]] = []  # those that overlap its tokens
    encodes: PromptPicture | None = None  # it feeds no token, and is its step's only row

    @property
    def count(self) -> int:  # of tokens to feed
        return 0 if self.samples_only or self.encodes else len(self.tokens) or 1


class Proposal(Struct, frozen=True):
    """A guess at the tokens that follow a task's output."""

    tokens: list[int]
    confidences: list[float]  # from 0 to 1: how sure the proposer is of each token, if those before it are right


class Cutoff(Struct, frozen=True):
    """Tells a proposer when one more token would cost more than it is likely to save."""

    rates: Sequence[float] = (1.0,)  # the measured acceptance for equal ranges of confidence, lowest first
    mean_rate: float = 1.0
    least_chance: float = 0.0

    def rate(self, confidence: float) -> float:
        return self.rates[grade(confidence, len(self.rates))]

    def allows_more(self, confidences: Sequence[float]) -> bool:
        rates = [self.rate(confidence) for confidence in confidences]
        return not rates or math.prod(rates) * max(rates[-1], self.mean_rate) >= self.least_chance


def grade(confidence: float, grades: int) -> int:
    """Which of so many equal ranges a confidence is in. NaN is in the lowest."""
    return min(int(confidence * grades), grades - 1) if confidence > 0 else 0


class TextStep(Struct):
    rows: list[Row]
    waits: bool = False  # collect the previous step first, since launching this one would hold up its results
    held: bool = False  # it could have overlapped the previous step, but for speculation
    cutoff: Cutoff = Cutoff()


class RowResult(Struct):
    value: Token | Embedding | None = None  # for a row that is `last`
    prompt_scores: list[Score] = []  # if asked for: of each prompt token that follows one of the row's tokens
    late: bool = False  # there is no token yet, because its grammar mask was not ready
    error: str | None = None  # this row alone can't go on, say because its grammar is stuck
    accepted: list[Token] = []  # the proposals that the sampler picked too. They come before all of the above.
    proposal: Proposal | None = None  # of what comes after `value`
    propose_seconds: float = 0.0  # this row's share of the time that the proposer took
    embeddings: Embeddings = []  # of the picture that the row encodes
