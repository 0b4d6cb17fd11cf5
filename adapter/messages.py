"""The messages of a rank's control socket.

An attempt has one task on each rank of its route. A router gives orders about tasks and the rank answers with
events, all under one lease. Each side numbers what it sends, so a lost message shows as a gap. A gap ends the lease,
and with it every task, which the router then recovers as it would after a crash.

A field whose `name=` differs keeps that name on the wire, for released routers and ranks. `task_id` is unrelated to
tasks: it is FastDeploy's name for the id that matches a reply to its command.
"""

from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from adapter.card import Card
from adapter.lora import Catalog, Lora, Turn
from adapter.payload import Payload, Segment
from adapter.results import Result
from adapter.roles import Role, Stage
from adapter.tiers import TierHints
from adapter.vision import Expansion, PictureFormat
from adapter.work import Count, Positive, Work

Peer = tuple[bytes, ...]  # the frames that address a reply
MAX_STEP_SECONDS = 3600


class Source(Struct, frozen=True):
    """The task whose tensors another task starts from."""

    task: str = field(name="leg")
    rank_id: str
    boot_id: str
    address: str  # its rank's handoff socket
    encrypted: bool = False
    segment: Segment | None = None  # for ranks of an older version; newer ones learn it from the chunk


class Submit(Struct, frozen=True, tag=True, omit_defaults=True):
    task: str = field(name="leg")
    request_id: str
    work: Work
    stages: tuple[Stage, ...]  # none: the task only holds a cached prefix for the next task to pull
    key: bytes  # the attempt's secret, which the receiver of a handoff must show
    source: Source | None = None
    hands_off: bool = False  # another task will pull from this one
    priority: int = 0  # a higher number is preempted first
    cached: Count = 0  # prompt tokens that the router expects the task to find or pull; only the backlog uses it
    # Routers with the same stale payload choose the same rank. It refuses if more prompt tokens than this are ahead.
    max_backlog: Count | None = field(default=None, name="patience")
    # While other tasks decode, prefill in chunks that keep a step within this time.
    max_step_seconds: Annotated[float, Meta(gt=0, le=MAX_STEP_SECONDS)] | None = field(default=None, name="gap")
    tenant: str = ""  # tenants take turns on a rank
    scores_in_parts: bool = False  # send each step's `PromptScores`, since one message with all would stall its reader
    pulls_pictures: bool = False  # the source is an encode task, and hands on embeddings in place of KV


class Continue(Struct, frozen=True, tag=True):
    """Gives a decode task the token that prefill sampled."""

    task: str = field(name="leg")
    token: Count


class Cancel(Struct, frozen=True, tag=True):
    task: str = field(name="leg")


class SetRole(Struct, frozen=True, tag=True):
    role: Role


class Probe(Struct, frozen=True, tag=True):
    """Has the rank measure how fast it pulls from another, unless it has done so lately."""

    source: Source  # with no task


Order = Submit | Continue | Cancel | SetRole | Probe


class Started(Struct, frozen=True, tag=True, array_like=True):
    task: str
    stage: Stage
    cached_tokens: int = 0


class Offered(Struct, frozen=True, tag=True, array_like=True):
    """The next task may now pull."""

    task: str


class Received(Struct, frozen=True, tag=True, array_like=True):
    task: str
    size: int  # in bytes
    transport: str


class Output(Struct, frozen=True, tag=True, array_like=True):
    task: str
    position: int  # of a token in the request's output
    result: Result


class Checkpoint(Struct, frozen=True, tag=True, array_like=True):
    task: str
    steps: int
    state: bytes


class Done(Struct, frozen=True, tag=True, array_like=True):
    task: str


class Reason(StrEnum):
    REFUSED = "refused"
    PREEMPTED = "preempted"
    DRAINING = "draining"
    HANDOFF = "handoff"
    ERROR = "error"  # a step with the task in it raised
    INVALID = "invalid"  # no rank could serve the request


class Returned(Struct, frozen=True, tag=True, array_like=True):
    """The rank has dropped the task unfinished."""

    task: str
    reason: Reason
    message: str = ""


class CacheChanged(Struct, frozen=True, tag=True, array_like=True):
    """Changes to the prefix cache, as hints. The first under a lease adds all that the rank has cached."""

    added: list[int]  # a hint is added again whenever it joins or leaves `held`
    evicted: list[int]
    held: list[int] = []  # of `added`, those that running tasks hold: another task can share them at no cost in blocks
    tiers: dict[str, TierHints] = {}  # by the tier's name


TaskEvent = Started | Offered | Received | Output | Checkpoint | Done | Returned
Event = TaskEvent | CacheChanged


class Claim(Struct, frozen=True):
    """Renews a router's lease, or asks for one if the rank doesn't hold it."""

    lease: str = ""
    sent: int = 0  # dispatches so far
    abandon: bool = False  # drop that lease's tasks and grant another
    wants_lead: bool = False  # it wants to be the one router that rebalances roles
    wants_room: bool = False  # it has a queue, so it needs a payload whenever room is freed
    # Asks the rank to push its payload when that changes, at most this often.
    push_interval: Annotated[float, Meta(ge=0.001, le=3600)] | None = field(default=None, name="every")
    catalog_version: int | None = None  # of the LoRA catalog that the router has; None if it wants none
    lora_turn: Turn | None = None
    pipeline_loras: bool = False  # it serves the adapters of image and video models too


class _Command(Struct, frozen=True, tag_field="cmd"):
    task_id: str


class GetPayload(_Command, frozen=True, tag="get_payload"):
    claim: Claim | None = None


class GetMetrics(_Command, frozen=True, tag="get_metrics"):
    pass


class ConnectRdma(_Command, frozen=True, tag="connect_rdma"):
    ip: str
    rdma_ports: Annotated[list[int | str], Meta(min_length=1, max_length=64)] | int | str


class GetCard(_Command, frozen=True, tag="get_card"):
    pass


class PutImage(_Command, frozen=True, tag="put_image"):
    image: bytes


class GetImage(_Command, frozen=True, tag="get_image"):
    key: str


class ResetPrefixCache(_Command, frozen=True, tag="reset_prefix_cache"):
    every_model: bool = False  # also delete the files that other models, or other settings, left in --kv-dir


class ExpandPicture(_Command, frozen=True, tag="expand_picture"):
    """Has the rank run its processor on a blank picture of this size. An error says why that takes none."""

    width: Positive
    height: Positive


class LoadLora(_Command, frozen=True, tag="load_lora"):
    """With no digest, the rank takes whatever the source holds. Its answer is the whole entry."""

    lora: Lora


class UnloadLora(_Command, frozen=True, tag="unload_lora"):
    name: str
    revision: int


class Dispatch(_Command, frozen=True, tag="dispatch"):
    lease: str
    number: int  # counts from 1
    orders: list[Order]


_LoraCommand = LoadLora | UnloadLora
_ImageCommand = PutImage | GetImage | ExpandPicture
Command = GetPayload | GetMetrics | ConnectRdma | GetCard | _ImageCommand | ResetPrefixCache | _LoraCommand | Dispatch


class Report(Struct, frozen=True, omit_defaults=True):
    lease: str
    sent: int  # reports with events so far, this one included
    received: int  # dispatches that the payload includes
    events: list[Event] = []
    payload: Payload | None = None
    lead: bool = False  # of the routers that want to change roles, this one has held its lease longest
    pushes: bool = field(default=False, name="volunteers")  # in a poll's answer: the rank honours `push_interval`
    catalog: Catalog | None = None  # if it is newer than the router's


class Reply(Struct, frozen=True, omit_defaults=True):
    task_id: Any  # the command's, or None if the rank speaks first
    result: Any = None
    error: str | None = None
    report: Report | None = None
    card: Card | None = None
    expansion: tuple[PictureFormat, Expansion] | None = None
