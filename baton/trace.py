"""Reads a request trace in Mooncake's format: one JSON object a line."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from node.settings import StartupError
from node.weights.paths import expanded

BLOCK_TOKENS = 512  # of the prompt, for each of a record's `hash_ids`

_EXAMPLE = '{"timestamp": 0, "input_length": 600, "output_length": 20, "hash_ids": [0, 1]}'


class Record(Struct, frozen=True):
    timestamp: Annotated[float, Meta(ge=0, lt=1e15)]  # milliseconds
    input_length: Annotated[int, Meta(ge=1, le=100_000_000)]
    output_length: Annotated[int, Meta(ge=0, le=100_000_000)]
    hash_ids: tuple[int, ...]  # equal where prefixes are equal; the prompt's rest, if any, is shared with no other


def read_trace(path: Path) -> list[Record]:
    """The records in order of arrival, the first at time 0."""
    try:
        text = expanded(path).read_text("utf-8-sig")
    except OSError as error:
        raise StartupError(f"The trace {path} can't be read: {error.strerror}.") from None
    except UnicodeError:
        raise StartupError(f"The trace {path} is not UTF-8 text. Unpack it, or save it as UTF-8.") from None
    decoder, records = msgspec.json.Decoder(Record, strict=False), []
    for number, line in enumerate(text.split("\n"), 1):
        # Files that were joined have a byte order mark where each of them began.
        if line := line.lstrip("\ufeff").strip():
            try:
                records.append(decoder.decode(line))
            except msgspec.DecodeError as error:
                raise StartupError(
                    f"Line {number} of {path}, {line[:60]!r}: {error}. Each line must be like {_EXAMPLE}."
                ) from None
    if not records:
        raise StartupError(f"The trace {path} has no requests. Each line must be like {_EXAMPLE}.")
    records.sort(key=lambda record: record.timestamp)
    start = records[0].timestamp
    return [msgspec.structs.replace(record, timestamp=record.timestamp - start) for record in records]
