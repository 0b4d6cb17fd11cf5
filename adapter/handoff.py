"""The messages of a rank's handoff socket. `task` is always the sending task, whose tensors move."""

from typing import Annotated

from msgspec import Meta, Struct, field

from adapter.messages import Source
from adapter.payload import Segment
from adapter.work import Count


class Cells(Struct, frozen=True, array_like=True):
    """A rectangle of a block: some of its layers and KV heads. Each range is a start and an end."""

    layers: tuple[Count, Count]
    heads: tuple[Count, Count]

    @property
    def count(self) -> int:
        return len(range(*self.layers)) * len(range(*self.heads))


class Shard(Struct, frozen=True, array_like=True):
    """What one worker holds of each of its rank's blocks, and the ways to read it."""

    cells: Cells
    host: str | None  # of its handoff socket; None is the lead's
    port: int
    segment: Segment | None = None
    nixl: bool = False


class _Ask(Struct, frozen=True, tag=True):
    task: str = field(name="leg")
    boot_id: str
    key: bytes


class Pull(_Ask, frozen=True):
    """Asks for the full group's pages from `start` on, and then for the tail. The answer comes once some are done."""

    start: Count
    inline: bool = True  # the receiver can't read the sender's memory, so the blocks' bytes must follow the chunk
    tail_start: Count = 0


class Release(_Ask, frozen=True):
    """The receiver has copied everything. The sender answers with a `Verdict`, and then frees its blocks."""


class Tail(Struct, frozen=True, array_like=True):
    """A place among the pages of a task's windows and states, which are final only when its prefill has ended."""

    start: Count
    checkpoint: Count  # an earlier position, from which the tail also lets a later prompt resume


class Chunk(Struct, frozen=True, tag=True):
    task: str = field(name="leg")
    start: Count = 0
    blocks: list[Count] = []  # pages of the sender's cache
    tokens: Count = 0  # how many the sequence has, up to the end of these blocks
    stage_output: bytes | None = field(default=None, name="parcel")  # what an image stage hands on, in place of blocks
    last: bool = True
    shards: list[Shard] = []  # which workers hold which layers and KV heads of them
    ticket: bytes = b""  # the secret that lets the receiver read from those workers
    tail: Tail | None = None  # if the pages are the tail's


class Pending(Struct, frozen=True, tag=True):
    """The sender is still computing."""

    task: str = field(name="leg")


class Verdict(Struct, frozen=True, tag=True):
    """Whether the sender still holds the task. If not, what was copied may belong to another request."""

    task: str = field(name="leg")
    held: bool


# Between one worker and another. The handoff's state machine has no part in these.


class Exposed(Struct, frozen=True, tag=True):
    """Memory that NIXL can read."""

    metadata: bytes
    address: int
    size: int
    gpu: int | None


class Hello(Struct, frozen=True, tag=True, omit_defaults=True):
    """Tries the link, and is answered in kind."""

    beacon: Exposed | None = None  # a few known bytes, with which to try NIXL


class Expose(Struct, frozen=True, tag=True):
    """Asks a worker for the `Exposed` of its cache."""

    ticket: bytes


class Read(Struct, frozen=True, tag=True):
    """Asks a worker for bytes of its cache, over TCP."""

    ticket: bytes
    blocks: Annotated[list[Count], Meta(min_length=1)]
    cells: Cells


class Served(Struct, frozen=True, tag=True):
    """The bytes of a read follow."""


class Fetch(Struct, frozen=True, tag=True):
    """A lead has one of its own workers copy its cells of a chunk."""

    key: bytes
    number: int
    source: Source
    chunk: Chunk
    into: list[Count]


class Fetched(Struct, frozen=True, tag=True):
    number: int
    transport: str | None  # None if it failed


TransferRequest = Hello | Expose | Read | Fetch
Ask = Pull | Release
Answer = Chunk | Pending | Verdict
