"""One task's output so far, and what follows from it for the next token: bias, penalties and masks."""

import math
from collections import Counter

import torch
from torch import Tensor

from adapter.work import TextWork
from node.text.sampling.grammar import Grammar

HUGE = 1e30  # adjusted logits stay within this, so that no bias or penalty overflows float32


class Output:
    """The state depends only on the request and its tokens so far, so any rank can take a task over."""

    def __init__(self, work: TextWork, vocab_size: int) -> None:
        _check(work, vocab_size)
        self.work = work
        self.tokens = list(work.output)
        self.grammar: Grammar | None = None
        self._vocab_size = vocab_size
        self._parsed = 0  # how many of the tokens the grammar has seen
        self._counts = Counter(work.output)
        self._seen: Tensor | None = None  # the tokens of prompt and output, for the repetition penalty
        self._bias: tuple[Tensor, Tensor] | None = None  # tokens, and what to add to their logits

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self._counts[token] += 1
        if self._seen is not None and self._counts[token] == 1:
            self._seen = torch.cat([self._seen, self._seen.new_tensor([token])])

    def catch_up(self, work: TextWork) -> None:
        """Adopts a newer copy of the work. A decode task may be prepared before prefill has sent its first token."""
        if work is not self.work:
            _check(work, self._vocab_size)
            self.work = work
            for token in work.output[len(self.tokens) :]:
                self.append(token)

    def rewind(self, length: int) -> None:
        """Drops tokens that were sampled ahead and never used, as when the task was preempted."""
        del self.tokens[length:]
        self._counts, self._seen = Counter(self.tokens), None
        if self.grammar is not None and self._parsed > length:
            self.grammar.restart()
            self._parsed = 0

    def parse(self) -> None:
        """Brings the grammar up to date."""
        if self.grammar is not None:
            self.grammar.advance(self.tokens[self._parsed :])
            self._parsed = len(self.tokens)

    @property
    def plain(self) -> bool:
        """Whether `adjust` would change nothing."""
        sampling = self.work.sampling
        return not (
            sampling.logit_bias
            or sampling.repetition_penalty != 1
            or sampling.frequency_penalty
            or sampling.presence_penalty
            or self.grammar
            or len(self.tokens) < sampling.min_tokens
        )

    def adjust(self, logits: Tensor) -> None:
        """Changes one row of logits in place. Raises ValueError if the grammar is stuck."""
        sampling = self.work.sampling
        if sampling.logit_bias:
            if self._bias is None:
                tokens = torch.tensor(list(sampling.logit_bias), device=logits.device)
                self._bias = tokens, logits.new_tensor([_bound(bias) for bias in sampling.logit_bias.values()])
            logits.index_add_(0, *self._bias)
        if sampling.repetition_penalty != 1:
            if self._seen is None:
                self._seen = torch.tensor(list({*self.work.prompt, *self.tokens}), device=logits.device)
            seen, penalty = logits[self._seen], max(_bound(sampling.repetition_penalty), 1 / HUGE)
            logits[self._seen] = torch.where(seen > 0, seen / penalty, seen * penalty).clamp_(-HUGE, HUGE)
        if self._counts and (sampling.frequency_penalty or sampling.presence_penalty):
            costs = logits.new_tensor(list(self._counts.values()))
            costs.mul_(_bound(sampling.frequency_penalty)).add_(_bound(sampling.presence_penalty))
            logits.index_add_(0, torch.tensor(list(self._counts), device=logits.device), costs, alpha=-1)

        may_stop = len(self.tokens) >= sampling.min_tokens
        if self.grammar is not None:
            self.parse()
            logits.masked_fill_(self.grammar.forbidden(may_stop).to(logits.device), -math.inf)
        elif not may_stop:
            logits[self.work.stop_tokens] = -math.inf


def _bound(value: float) -> float:
    return min(max(value, -HUGE), HUGE)


def _check(work: TextWork, vocab_size: int) -> None:
    """Raises ValueError if the work would index outside the vocabulary."""
    sampling = work.sampling
    for field, tokens in (
        ("prompt", work.prompt),
        ("output", work.output),
        ("stop_token_ids", work.stop_tokens),
        ("logit_bias", sampling.logit_bias),
    ):
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < vocab_size:
                raise ValueError(f"{field} holds token {token}, but this model's run from 0 to {vocab_size - 1}.")
    for field, count in (("logprobs", sampling.logprobs), ("prompt_logprobs", work.prompt_logprobs)):
        if count is not None and not 0 <= count <= vocab_size:
            raise ValueError(f"{field} asks for {count} tokens, but this model has only {vocab_size}.")
    fields = "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"
    for field in fields:
        if math.isnan(getattr(sampling, field)):
            raise ValueError(f"{field} is NaN. Give a number.")
