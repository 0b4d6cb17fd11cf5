"""A chat choice, as deltas or as a message."""

from collections.abc import Sequence

from adapter.results import Score
from router.api.openai.writer import Envelope, Json, Step, Writer, finite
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

    def _fields(self, steps: Sequence[Step], *, streamed: bool) -> Json | None:
        finish = steps[-1].finish
        text = steps[0].text if streamed else "".join(step.text for step in steps)
        if self._parser is None:
            parts = Parts(content=text)
        else:
            parts = self._parser.push(text, last=finish is not None) if streamed else self._parser.split(text)
        if not (parts.content or parts.reasoning or parts.calls or finish or self._detailed):
            return None

        # The role rides on the first real delta: load tools would time a chunk of its own as the first token.
        message: Json = {} if self._opened else {"role": "assistant"}
        if parts.content or not (parts.reasoning or parts.calls or self._opened):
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
            tokens = (step.token for step in steps if step.token)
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
