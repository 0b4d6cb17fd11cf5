"""What a command tells the router process that it starts."""

from msgspec import Struct, field

from node.logs import LogSettings
from router.settings import RouterSettings


class RouterBoot(Struct, frozen=True):
    settings: RouterSettings
    logs: LogSettings
    listener: int  # the listening socket's file descriptor
    await_ranks: bool  # report ready only once all the router's ranks are
    number: int = 0
    channel: int | None = field(default=None, name="line")  # a socket to the parent, if there are several workers
