"""What every tier has: blocks by name, a measured speed, and hints for routers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from adapter.cache_groups import FULL_ONLY
from adapter.hashes import hint
from adapter.payload import Payload
from adapter.tiers import TierReport
from node.cache.block import Key
from node.scheduling.pull_speeds import SAMPLE_BYTES, SMOOTHING, STALE_SECONDS

SAMPLE_SECONDS = 0.25  # a slow tier shows its speed in this time, with fewer than `SAMPLE_BYTES`
BATCH_BYTES = 32 * 2**20  # of one copy, unless a block is larger
STAGED_BATCHES = 6  # three on their way to files, and three on their way back


class Name(NamedTuple):
    """Of a block, in any tier."""

    group: int
    digest: bytes
    end: int  # the tokens up to the block's end

    @property
    def key(self) -> Key:
        return self.group, self.digest


class Geometry:
    """A block as the tiers keep it: whole, however the rank's workers share it."""

    def __init__(self, identity: Payload, batch_bytes: int = BATCH_BYTES) -> None:
        self.identity, self.page_bytes = identity, identity.block_bytes
        self.groups = identity.cache_groups or FULL_ONLY
        self.block_pages = [group.pages for group in self.groups]
        self.batch_pages = max(batch_bytes // self.page_bytes, *self.block_pages)
        self.staging_pages = STAGED_BATCHES * self.batch_pages  # of host memory, for blocks to and from files

    def pages(self, names: Iterable[Name]) -> int:
        return sum(self.block_pages[name.group] for name in names)

    def size(self, names: Iterable[Name]) -> int:
        return self.pages(names) * self.page_bytes

    def is_hinted(self, name: Name) -> bool:
        """A text can resume only where its last group can, so routers hear of that group alone."""
        return name.group == len(self.block_pages) - 1 and not name.end % self.identity.hint_stride


class Tier(ABC):
    """The accounts of a tier, with no I/O."""

    name: str

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.speed = 0.0  # as in `TierReport`
        self.backlog = 0  # bytes that tasks have still to restore from it
        self._measured_at = 0.0
        self._sample = 0, 0.0  # bytes and seconds
        self._hint_changes: dict[int, bool] = {}

    @abstractmethod
    def __contains__(self, key: Key) -> bool:
        """Whether a restore could get the block from here now."""

    @abstractmethod
    def names(self) -> Iterable[Name]: ...

    @abstractmethod
    def report(self) -> TierReport: ...

    # Speed.

    def measured(self, size: int, seconds: float, now: float) -> None:
        size, seconds = self._sample = self._sample[0] + size, self._sample[1] + seconds
        if size and seconds and (size >= SAMPLE_BYTES or seconds >= SAMPLE_SECONDS):
            speed = 1 / ((1 - SMOOTHING) / self.speed + SMOOTHING * seconds / size) if self.speed else size / seconds
            self.speed = float(f"{speed:.2g}")
            self._measured_at, self._sample = now, (0, 0.0)

    def tick(self, now: float) -> None:
        """A tier that looked too slow to be used would never be timed again, so it gets another try."""
        if now - self._measured_at > STALE_SECONDS:
            self.speed = 0.0

    # Hints.

    def _note(self, name: Name, present: bool) -> None:
        if self.geometry.is_hinted(name):
            self._hint_changes[hint(name.digest)] = present

    def hints(self) -> dict[int, bool]:
        return {hint(name.digest): True for name in self.names() if self.geometry.is_hinted(name)}

    def take_hint_changes(self) -> dict[int, bool]:
        changes, self._hint_changes = self._hint_changes, {}
        return changes
