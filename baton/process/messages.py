"""What a command tells the router process that it starts."""

from msgspec import Struct

from node.logs import LogSettings
from router.settings import RouterSettings


class RouterBoot(Struct, frozen=True):
    settings: RouterSettings
    logs: LogSettings
    listener: int
    await_ranks: bool  # it says that it is ready only once all its ranks are
    number: int = 0
    line: int | None = None  # to the parent, if there are other workers
