"""A response as it is stored: an `Opening`, and then any number of `Progress`, each a chunk of JSON.

Every view of a response, whole or streamed and on any router, is made from these. Stored responses must open in every
later release, so a field may be added only with a default. Any other change needs a new version and a migration.
"""

import time
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from adapter.abilities import Ability
from adapter.work import TextWork
from router.api.stored_json import decode, decode_versioned

VERSION = 1

Json = dict[str, Any]
Status = Literal["completed", "incomplete", "failed", "cancelled"]


class Plan(Struct):
    """What another router needs to carry on with a background response."""

    body: Raw  # the request, without its input
    work: TextWork  # the exact prompt, seed and adapter: a template may print the date, and a name be reused
    needs: list[Ability]  # so that a router that lacks a newer one refuses the job, and doesn't drop a field of it


class Opening(Struct, kw_only=True):
    version: int = VERSION
    id: str
    created_at: int
    settings: Json  # the request's fields that the response repeats
    conversation: Raw  # the input items, with all those of the previous responses before them
    plan: Raw = msgspec.field(default=Raw(b"null"), name="job")  # only a router that takes over decodes it

    @property
    def is_background(self) -> bool:
        return bool(self.settings["background"])


class Piece(Struct, array_like=True):
    kind: Literal["text", "reasoning", "function_call", "custom_tool_call", "arguments"]
    text: str  # a call's is its tool's name
    call_id: str = ""
    namespace: str | None = None


class Step(Struct, array_like=True):
    """A token, and what the client got for it."""

    token: int | None
    pieces: list[Piece] = []
    logprob: str = ""  # in JSON


class Counts(Struct):
    input: int
    cached: int
    output: int
    reasoning: int


class Ending(Struct, omit_defaults=True):
    status: Status
    usage: Counts | None = None
    error: Json | None = None
    reason: str | None = None  # why it is incomplete


class Progress(Struct, omit_defaults=True):
    steps: list[Step] = []
    ending: Ending | None = None
    fingerprint: str | None = None  # of the weights that gave the steps
    at: float = msgspec.field(default_factory=time.time)


def decode_opening(chunk: bytes) -> Opening:
    return decode_versioned(chunk, Opening, VERSION)


def decode_progress(chunks: list[bytes]) -> list[Progress]:
    return [decode(chunk, Progress) for chunk in chunks]


def decode_plan(opening: Opening) -> Plan:
    return decode(opening.plan, Plan)
