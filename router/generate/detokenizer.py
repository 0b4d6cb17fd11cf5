"""Tokens to text, one at a time and in constant time."""

from codecs import utf_8_decode

from router.generate.vocabulary import Vocabulary


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int], *, fresh: bool) -> None:
        """Skips `hidden` ids. A `fresh` text continues no prompt, so SentencePiece's leading space is dropped."""
        self._vocabulary = vocabulary
        self._hidden = hidden
        self._fresh = fresh
        self._partial = b""  # the bytes of an incomplete UTF-8 character

    def push(self, id: int) -> str:
        if id in self._hidden or not (piece := self._vocabulary.piece(id)):  # ids that pad a vocabulary are empty
            return ""
        if isinstance(piece, str):
            if self._fresh:
                self._fresh = False
                return self._vocabulary.decode([id])
            return self.flush() + piece if self._partial else piece
        self._fresh = False
        data = self._partial + piece
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
