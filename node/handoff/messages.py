"""The messages of a rank's handoff socket. `leg` is always the sending leg, whose tensors move."""

from msgspec import Struct

from adapter.work import Count


class _Ask(Struct, frozen=True, tag=True):
    leg: str
    boot_id: str
    key: bytes


class Pull(_Ask, frozen=True):
    """Asks for the blocks from `start` on. The answer comes once some are finished."""

    start: Count
    inline: bool = True  # the puller can't read the sender's memory, so the blocks' bytes must follow the chunk


class Release(_Ask, frozen=True):
    """The puller has copied everything. Did the sender hold it all along?"""


class Hello(Struct, frozen=True, tag=True):
    """Tries the link. It is sent back as it came."""


class Chunk(Struct, frozen=True, tag=True):
    leg: str
    start: Count = 0
    blocks: list[Count] = []  # where they lie in the sender's cache
    tokens: Count = 0  # how many the sequence has, up to the end of these blocks
    parcel: bytes | None = None  # what an image stage hands on, in place of blocks
    last: bool = True


class Pending(Struct, frozen=True, tag=True):
    """The sender is still computing."""

    leg: str


class Verdict(Struct, frozen=True, tag=True):
    leg: str
    held: bool


Ask = Pull | Release
Answer = Chunk | Pending | Verdict
