"""What an engine and its ranks say to each other."""

from msgspec import Struct

from node.settings import RankSettings, Seat


class Boot(Struct, frozen=True, tag=True):
    rank_id: str
    model_name: str
    folder: str
    seat: Seat
    settings: RankSettings
    control_fd: int  # listening sockets, which the engine keeps across restarts
    handoff_fd: int
    handoff_port: int
    sibling_ports: list[int]


class Drain(Struct, frozen=True, tag=True):
    pass


class Stop(Struct, frozen=True, tag=True):
    """Give back what is left, and exit."""


class Progress(Struct, frozen=True, tag=True):
    doing: str


class Ready(Struct, frozen=True, tag=True):
    summary: str


class Failed(Struct, frozen=True, tag=True):
    cause: str


class Pulse(Struct, frozen=True, tag=True):
    drained: bool
    stuck: bool


ToRank = Boot | Drain | Stop
ToEngine = Progress | Ready | Failed | Pulse
