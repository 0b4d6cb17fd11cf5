"""Structured output: which tokens a request's grammar allows next."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from adapter.card import TextCard


class Grammar:
    """One output's state in its grammar. A method raises ValueError if the output can't go on."""

    def __init__(self, tokenizer: LLTokenizer, source: str, vocab_size: int, stop_tokens: Sequence[int]) -> None:
        # A verbose error quotes the output and the whole grammar, and errors may be logged.
        self._matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._vocab_size = vocab_size
        self._end_tokens = [token for token in tokenizer.eos_tokens if token < vocab_size]
        self._stop_tokens = list(stop_tokens)
        self._check("The grammar is not valid")

    def advance(self, tokens: Sequence[int]) -> None:
        # A stop token ends the output, whether or not it is one of the tokenizer's end tokens.
        self._matcher.consume_tokens([token for token in tokens if token not in self._stop_tokens])
        self._check("The output does not follow the grammar")

    def restart(self) -> None:
        self._matcher.reset()

    def forbidden(self, may_stop: bool) -> Tensor:
        """True for each forbidden token. Without `may_stop`, stop tokens are forbidden unless nothing else is left."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check("The grammar can't go on")
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        allowed[self._end_tokens] = False
        if self._matcher.is_accepting():
            allowed[self._stop_tokens] = True
        if not may_stop:
            longer = allowed.copy()
            longer[self._stop_tokens] = False
            allowed = longer if longer.any() else allowed
        if not allowed.any():
            raise ValueError(
                "The grammar allows no further token, and the request has no stop token to end on. "
                "Leave out ignore_eos, or give stop_token_ids."
            )
        return torch.from_numpy(~allowed)

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            raise ValueError(f"{problem}: {self._matcher.get_error().strip()[:500]}")


class GrammarCompiler:
    """Compiles grammars for one model, on any thread. The first one also pays for indexing the vocabulary."""

    def __init__(self, card: TextCard) -> None:
        self._card = card
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def compile(self, source: str, stop_tokens: Sequence[int]) -> Grammar:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = self._index_vocabulary()
        return Grammar(self._tokenizer, source, self._card.vocab_size, stop_tokens)

    def _index_vocabulary(self) -> LLTokenizer:
        try:
            return LLTokenizer(self._card.tokenizer, eos_token=self._card.stop_tokens or None)
        except ValueError as error:
            raise ValueError(f"Structured output does not work with this model's tokenizer: {error}") from error
