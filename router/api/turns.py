"""Makes a template's messages from the flat items or blocks that Responses and Messages send."""

from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from router.generate.conversation import Invocation, Message, Part, PastCall, PicturePart

Role = Literal["system", "user", "assistant", "tool"]
Piece = str | PicturePart


class _Turn(Struct):
    role: Role
    pieces: list[Piece] = []
    reasoning: list[str] = []
    calls: list[PastCall] = []
    call_id: str | None = None


class Turns:
    """Neighbours of one role become one message, since many templates insist that roles alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._names: dict[str, str] = {}  # of the calls, by id

    def say(self, role: Role, *pieces: Piece) -> None:
        """A system message that comes later becomes the user's, since many templates refuse or drop it."""
        late = role == "system" and self._turns and self._turns[-1].role != "system"
        self._turn("user" if late else role).pieces += pieces

    def reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)

    def call(self, id: str, name: str, arguments: str | dict[str, Any]) -> None:
        self._names[id] = name
        self._turn("assistant").calls.append(PastCall(Invocation(name, arguments), id))

    def result(self, id: str, pieces: list[Piece]) -> None:
        self._turns.append(_Turn("tool", pieces, call_id=id))

    def has_call(self, id: str) -> bool:
        return id in self._names

    def messages(self) -> list[Message]:
        return [
            Message(
                role=turn.role,
                content=_content(turn.pieces),
                name=self._names.get(turn.call_id or ""),
                tool_calls=turn.calls,
                tool_call_id=turn.call_id,
                reasoning="\n\n".join(turn.reasoning),
            )
            for turn in self._turns
        ]

    def _turn(self, role: Role) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def joined(pieces: list[Piece], separator: str) -> list[Piece]:
    """Neighbouring texts become one."""
    merged: list[Piece] = []
    for is_text, group in groupby(pieces, lambda piece: isinstance(piece, str)):
        run = list(group)
        merged += [separator.join(map(str, run))] if is_text else run
    return merged


def _content(pieces: list[Piece]) -> str | list[Part]:
    pieces = joined([piece for piece in pieces if piece], "\n\n")
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(map(str, pieces))
    return [Part("text", piece) if isinstance(piece, str) else piece for piece in pieces]
