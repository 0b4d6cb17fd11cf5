"""Messages as msgpack."""

from typing import Any, Generic, TypeVar

import msgspec

MAX_FRAME = 128 * 2**20  # ZMQ drops the connection of a peer that announces more

T = TypeVar("T")

encode = msgspec.msgpack.encode


class BadMessage(Exception):
    pass


class Decoder(Generic[T]):
    def __init__(self, kind: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kind).decode

    def __call__(self, frame: bytes) -> T:
        try:
            message: T = self._decode(frame)
        except (ValueError, msgspec.DecodeError, RecursionError, MemoryError, OverflowError) as error:
            raise BadMessage(str(error)[:200]) from None
        return message


class _Envelope(msgspec.Struct):
    task_id: str | int | None = None


_open_envelope = Decoder[_Envelope](_Envelope)


def task_id_of(frame: bytes) -> str | int | None:
    """The id of a bad message, if that much can be read, so that its sender can match the error to it."""
    try:
        return _open_envelope(frame).task_id
    except BadMessage:
        return None
