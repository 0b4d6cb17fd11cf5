"""A chat choice, as deltas or as a message."""

from collections.abc import Sequence

from adapter.results import Score
from router.api.openai.writer import Envelope, Json, TextDelta, Writer, finite
from router.generate.output_parser import OutputParser, Parts
from router.generate.vocabulary import Vocabulary


class ChatWriter(Writer):
    def __init__(
        self,
        envelope: Envelope,
        index: int,
        prompt: list[int],
        vocabulary: Vocabulary,
        parser: OutputParser | None,
        *,
        scored: bool,
    ) -> None:
        super().__init__(envelope, index, prompt, scored=scored)
        self._vocabulary = vocabulary
        self._parser = parser
        self._scored = scored

    def _fields(self, deltas: Sequence[TextDelta], *, streamed: bool) -> Json | None:
        finish = deltas[-1].finish
        text = deltas[0].text if streamed else "".join(delta.text for delta in deltas)
        if self._parser is None:
            parts = Parts(content=text)
        else:
            parts = self._parser.push(text, last=finish is not None) if streamed else self._parser.split(text)
        if not (parts.content or parts.reasoning or parts.calls or finish or self._per_token):
            return None

        # The role goes out with the first token: benchmark clients would time a role-only chunk as the first token.
        message: Json = {} if self._started else {"role": "assistant"}
        if parts.content or not (parts.reasoning or parts.calls or self._started):
            message["content"] = parts.content
        if parts.reasoning:
            message["reasoning"] = message["reasoning_content"] = parts.reasoning  # clients know one name or the other
        if parts.calls:
            message["tool_calls"] = parts.calls
        if not streamed:
            message = {"content": None, "refusal": None} | message
            for call in parts.calls:
                del call["index"]

        fields: Json = {"delta" if streamed else "message": message, "logprobs": None}
        if self._scored:
            tokens = (delta.token for delta in deltas if delta.token)
            fields["logprobs"] = {"content": [self._entry(token.id, token.score) for token in tokens if token.score]}
        if finish == "stop" and self._parser and self._parser.calls:
            fields["finish_reason"] = "tool_calls"
        return fields

    def _entry(self, id: int, score: Score) -> Json:
        return self._candidate(id, score.logprob) | {"top_logprobs": [self._candidate(*other) for other in score.top]}

    def _candidate(self, id: int, logprob: float) -> Json:
        piece = self._vocabulary.piece(id)
        data = piece.encode() if isinstance(piece, str) else piece
        return {"token": data.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(data)}
