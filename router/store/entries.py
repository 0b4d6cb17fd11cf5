"""What a store keeps, and what each kind of database must do for it.

An entry is a list of chunks. It is *open* while a job still writes it. An open entry has a lease, and
only the lease's holder may write. A router that dies stops renewing its leases, so another claims them.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

LEASE_SECONDS = 5.0  # only the pause after a router's death depends on this, and never what is written
END = -1  # the place after an entry's last chunk


class Key(Struct, frozen=True):
    """No tenant can name another's entry."""

    tenant: str
    id: str


class Lease(Struct, frozen=True):
    holder: str  # a secret that is new for each claim
    model: str  # a router claims only the entries of its own models; see `Job.lease_names`


class DatabaseError(Exception):
    """The database can't be reached or read. A write may or may not have taken effect."""


class Database(Protocol):
    """Each method is atomic, and may raise `DatabaseError`. An entry that has expired is absent."""

    async def create(self, key: Key, chunks: Sequence[bytes], lease: Lease | None, seconds: float, cap: int) -> bool:
        """Drops the tenant's oldest closed entries until all fit in `cap` bytes. False if open ones leave no room."""

    async def read(self, key: Key, start: int, stop: int | None) -> list[bytes] | None:
        """A slice of the chunks, with `start` below `stop`. None if there is no such entry."""

    async def ids(self, tenant: str, above: str, below: str, descending: bool, limit: int) -> list[str]:
        """The first ids of the tenant that lie between these two, in the order of their bytes."""

    async def write(
        self, key: Key, holder: str | None, chunks: Mapping[int, bytes], lease_seconds: float | None
    ) -> bool:
        """Replaces or adds the chunks at these places, which must leave no gap. It renews the lease, or with no
        `lease_seconds` closes the entry.

        False, with nothing changed, unless the entry is open and `holder` has its lease. None overrides any holder.
        """

    async def claim(self, holder: str, models: Collection[str], limit: int) -> list[Key]:
        """Takes over leases that have lapsed, the oldest first."""

    async def delete(self, key: Key) -> bool: ...

    async def close(self) -> None: ...
