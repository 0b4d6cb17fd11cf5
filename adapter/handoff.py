"""The messages of a rank's handoff socket. `task` is always the sending task, whose tensors move."""

from typing import Annotated, Literal, Self

from msgspec import Meta, Struct, field

from adapter.messages import Source
from adapter.payload import Segment
from adapter.work import Count

NO_TICKET = b""  # is enough to read a worker's trial pages


class Cells(Struct, frozen=True, array_like=True):
    """A rectangle of a block: some of its layers and KV heads. Each range is a start and an end."""

    layers: tuple[Count, Count]
    heads: tuple[Count, Count]

    @property
    def shape(self) -> tuple[int, int]:
        return len(range(*self.layers)), len(range(*self.heads))

    @property
    def count(self) -> int:
        return self.shape[0] * self.shape[1]


class Share(Struct, frozen=True, array_like=True):
    """What a worker holds of each block, where that is no rectangle of each page. See node/cache/share.py."""

    page_bytes: Annotated[int, Meta(gt=0)]
    runs: tuple[bytes, ...]  # for each cache group, in little-endian int64


class Edges(Struct, frozen=True, array_like=True):
    """The pages that some pages lack of their first block and of their last. A `Share` may keep their bytes there."""

    before: tuple[Count, ...] = ()
    after: tuple[Count, ...] = ()


class Access(Struct, frozen=True, omit_defaults=True):
    """The order of a worker's pages, and the ways to read them other than its handoff socket."""

    order: Literal["tiled", "standard"] = "tiled"
    segment: Segment | None = None  # its cache, if that is in main memory
    gpu_segment: Segment | None = None  # the CUDA IPC handle of its cache
    nixl: bool = False
    stream_port: int = 0
    trial_page: Count | None = None  # holds no request's data
    spans: bool = False  # it answers `ReadSpans`
    share: Share | None = None  # if so, its `cells` stand for all that it holds
    # Under --dp-attention or --cp: its holder, and how many there are. Chunks then name pages by their rank's numbers,
    # of which it has some under numbers of its own. See node/cache/holders.py.
    holder: Count = 0
    holders: Annotated[int, Meta(gt=0)] = 1

    @property
    def is_plain(self) -> bool:
        """Whether it has a rectangle of every page, which is all that older ranks can read."""
        return self.share is None and self.holders == 1


class Shard(Struct, frozen=True, array_like=True):
    """What one worker holds of each of its rank's blocks, and the ways to read it."""

    cells: Cells
    host: str | None  # of its handoff socket; None is the lead's
    port: int
    # An older rank knows only these two ways, and takes what it reads by them to be tiled.
    segment: Segment | None = None
    nixl: bool = False
    access: Access | None = None

    @classmethod
    def of(cls, cells: Cells, host: str | None, port: int, access: Access) -> Self:
        tiled = access.order == "tiled"
        return cls(cells, host, port, access.segment if tiled else None, access.nixl and tiled, access)

    @property
    def ways(self) -> Access:
        return self.access or Access(segment=self.segment, nixl=self.nixl)


class _Ask(Struct, frozen=True, tag=True):
    task: str = field(name="leg")
    boot_id: str
    key: bytes


class Pull(_Ask, frozen=True):
    """Asks for the full group's pages from `start` on, and then for the tail. The answer comes once some are done."""

    start: Count
    inline: bool = True  # an older receiver may want the blocks' bytes, tiled, to follow the chunk
    tail_start: Count = 0
    chunk_bytes: Count = 0  # the receiver's link can take chunks this large, if that is more than the sender's default


class Release(_Ask, frozen=True):
    """The receiver has copied everything. The sender answers with a `Verdict`, and then frees its blocks."""


class Tail(Struct, frozen=True, array_like=True):
    """A place among the pages of a task's windows and states, which are final only when its prefill has ended."""

    start: Count
    checkpoint: Count  # an earlier position, from which the tail also lets a later prompt resume


class AnnexPages(Struct, frozen=True):
    """What a speculating rank's head keeps for a chunk's pages."""

    name: str  # of the head and its layout
    order: Literal["tiled", "standard"]
    data: bytes


class Chunk(Struct, frozen=True, tag=True):
    task: str = field(name="leg")
    start: Count = 0
    blocks: list[Count] = []  # pages of the sender's cache
    tokens: Count = 0  # how many the sequence has, up to the end of these blocks
    stage_output: bytes | None = field(default=None, name="parcel")  # what other stages hand on, in place of blocks
    last: bool = True
    shards: list[Shard] = []  # which workers hold which layers and KV heads of them
    ticket: bytes = b""  # the secret that lets the receiver read from those workers
    tail: Tail | None = None  # if the pages are the tail's
    pages: list[Count] = []  # of a sender in the standard order, whose `blocks` are then labels for a tiled `Read`
    annex: AnnexPages | None = None
    edges: Edges = Edges()
    parts: list[Shard] = []  # the workers, if older receivers can't read them. `shards` is then a stand-in.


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
    raw: bool = False  # `blocks` are pages, wanted in the worker's own order; else they are a chunk's, wanted tiled


class ReadSpans(Struct, frozen=True, tag=True):
    """Asks a worker for any bytes of its cache, over TCP."""

    ticket: bytes
    spans: bytes  # their starts and then their sizes, in little-endian int64


class Served(Struct, frozen=True, tag=True, omit_defaults=True):
    """The bytes of a read follow. On a stream, it says how many, or why there are none."""

    size: Count = 0
    error: str = ""
    padding: bytes = b""  # aligns the bytes that follow


class AskTrial(Struct, frozen=True, tag=True):
    """Asks a lead for a `Trial`."""


class Trial(Struct, frozen=True, tag=True):
    """A chunk of a rank's trial pages, with which to measure the link."""

    rank_id: str
    boot_id: str
    page_bytes: int
    chunk: Chunk


class Fetch(Struct, frozen=True, tag=True):
    """A lead has one of its own workers copy its cells of a chunk."""

    key: bytes
    number: int
    source: Source
    chunk: Chunk
    into: list[Count]
    edges: Edges = Edges()  # of `into`


class Fetched(Struct, frozen=True, tag=True):
    number: int
    transport: str | None  # None if it failed
    seconds: float = 0.0  # of the copy alone


TransferRequest = Hello | Expose | Read | ReadSpans | Fetch | AskTrial
Ask = Pull | Release
Answer = Chunk | Pending | Verdict
