"""Text to token ids."""

from contextlib import suppress

import fastokens
from tokenizers import Tokenizer

# Past 16 KiB, which this many characters can reach, fastokens spreads over up to 32 threads that each keep a cache.
SHORT = 4096


class Encoder:
    """fastokens gives the same ids as `reference` in a seventh of the time, but knows only the usual kinds of BPE."""

    def __init__(self, reference: Tokenizer, source: str) -> None:
        self._reference = reference
        self.quick: fastokens.Tokenizer | None = None
        reference.no_truncation()
        reference.no_padding()
        if any(getattr(reference.model, affix, None) for affix in ("end_of_word_suffix", "continuing_subword_prefix")):
            return  # fastokens takes these, but can then give other ids
        with suppress(ValueError):
            self.quick = fastokens.Tokenizer.from_json_str(source)
            self.quick.no_truncation()
            self.quick.no_padding()

    def __call__(self, text: str, special: bool) -> list[int]:
        if self.quick and len(text) <= SHORT:
            try:
                return self.quick.encode(text, special).ids
            except ValueError:
                pass  # a byte that has no token, which the reference drops
        # The batch call releases the GIL, and the fast one skips the offsets.
        ids: list[int] = self._reference.encode_batch_fast([text], add_special_tokens=special)[0].ids
        return ids
