"""What a command tells the router process that it starts."""

from msgspec import Struct

from node.logs import LogSettings
from router.settings import RouterSettings


class RouterBoot(Struct, frozen=True):
    settings: RouterSettings
    logs: LogSettings
    listener: int
