"""Tokens to text, one at a time and in constant time."""

from codecs import utf_8_decode

from router.api.vocabulary import Vocabulary


class Detokenizer:
    __slots__ = ("_fresh", "_hidden", "_partial", "vocabulary")

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int], *, fresh: bool) -> None:
        """A `fresh` text continues nothing, so it loses the space that SentencePiece puts before a first word."""
        self.vocabulary = vocabulary
        self._hidden = hidden
        self._fresh = fresh
        self._partial = b""  # the start of a character

    def push(self, id: int) -> str:
        if id in self._hidden or not (piece := self.vocabulary.piece(id)):  # ids that pad a vocabulary are empty
            return ""
        if isinstance(piece, str):
            if self._fresh:
                self._fresh = False
                return self.vocabulary.decode([id])
            return self.flush() + piece if self._partial else piece
        self._fresh = False
        data = self._partial + piece
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    @property
    def settled(self) -> bool:
        """Whether the next piece of whole characters would come out as it is."""
        return not (self._fresh or self._partial)

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
