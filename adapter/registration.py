"""How a node tells a router of its ranks: `POST /ranks`, again and again."""

from typing import Annotated

from msgspec import Meta, Struct

SIGNATURE_HEADER = "x-baton-signature"
REPEAT_SECONDS = 2.0


class Registration(Struct, frozen=True):
    ports: Annotated[list[Annotated[int, Meta(gt=0, lt=65536)]], Meta(max_length=256)]  # of the control sockets
    host: str | None = None  # None: the host that this came from
