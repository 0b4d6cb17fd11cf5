"""What an engine and its ranks say to each other."""

from pathlib import Path

from msgspec import Struct

from node.settings import RankSettings, WorkerSpec


class WorkerGroup(Struct, frozen=True, kw_only=True):
    """A worker's place in a sharded rank, and how it finds the lead."""

    worker: int = 0  # the lead is 0
    key: bytes  # a secret that only this rank's workers know
    host: str = ""  # the address for this worker's connections to the others
    lead_host: str
    calls_port: int
    rendezvous_port: int  # torch.distributed's
    calls_fd: int = -1  # on the lead, the sockets that listen on those two ports
    rendezvous_fd: int = -1


class Boot(Struct, frozen=True, tag=True):
    rank_id: str
    model_name: str
    folder: str
    spec: WorkerSpec
    settings: RankSettings
    host: str
    sibling_ports: list[int]
    draft_folder: str | None = None
    restarted: bool = False  # the rank has been up before
    # The launcher fills in the rest.
    boot_id: str = ""
    checksum: str = ""  # of the weights, for the lead of a rank with --kv-dir
    control_fd: int = -1  # listening sockets
    handoff_fd: int = -1
    handoff_port: int = 0
    group: WorkerGroup | None = None

    @property
    def draft(self) -> Path | None:
        return Path(self.draft_folder) if self.draft_folder else None


class Preload(Struct, frozen=True, tag=True):
    """In place of `Boot`: import what this model's workers need, and be their fork server."""

    folder: str
    settings: RankSettings


class RankFailure(BaseException):
    """The rank can't go on. Not an `Exception`, since the step loop catches those and fails only the step."""


class Drain(Struct, frozen=True, tag=True):
    pass


class Stop(Struct, frozen=True, tag=True):
    """Return unfinished tasks to their routers, and exit."""


class Progress(Struct, frozen=True, tag=True):
    doing: str


class Ready(Struct, frozen=True, tag=True):
    summary: str


class Failed(Struct, frozen=True, tag=True):
    cause: str


class Heartbeat(Struct, frozen=True, tag=True):
    drained: bool
    stuck_because: str | None = None


ToRank = Boot | Preload | Drain | Stop
ToEngine = Progress | Ready | Failed | Heartbeat
