"""What a rank tells routers of the tiers below its cache. docs/tiers.md explains them."""

from typing import Annotated

from msgspec import Meta, Struct

HOST, FILES = "host", "files"


class TierReport(Struct, frozen=True, omit_defaults=True):
    """A tier's part of the payload. Sizes are in bytes."""

    name: str
    id: str  # equal on ranks that share the tier
    size: int
    capacity: int
    speed: Annotated[float, Meta(ge=0)]  # bytes per second, into the rank's cache; 0 if no recent restore was timed
    backlog: int = 0  # what tasks have still to restore from it
    problem: str = ""  # why it can't be read or written at the moment
    readable: bool = True

    def seconds(self, size: int) -> float:
        """Until this many more bytes would have been restored."""
        return self.copy_seconds(self.backlog + size)

    def copy_seconds(self, size: int) -> float:
        """A tier of unknown speed costs nothing, so that it is tried: only a restore can measure it."""
        return size / self.speed if self.speed else 0.0


class TierHints(Struct, frozen=True, array_like=True):
    """Changes to the prefixes at which a tier lets a prompt resume."""

    added: list[int]
    removed: list[int]
