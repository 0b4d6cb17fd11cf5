"""Tracks KV copies in which each of a rank's workers fetches its own shard. A pure state machine."""

from dataclasses import dataclass, field

from adapter.handoff import Fetched
from node.handoff.state import SILENCE_SECONDS, Copy


@dataclass
class _PendingCopy:
    copy: Copy
    since: float  # when it began, or when its source last delivered
    transports: list[str | None] = field(default_factory=list)  # of the workers that have finished


class Fetches:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._open: dict[int, _PendingCopy] = {}
        self._count = 0

    def __len__(self) -> int:
        return len(self._open)

    def begin(self, copy: Copy, now: float) -> int:
        self._count += 1
        self._open[self._count] = _PendingCopy(copy, now)
        return self._count

    def on_fetched(self, fetched: Fetched, now: float) -> tuple[Copy, list[str | None]] | None:
        """Returns the copy when its last worker reports, even after a failure: others may still write its blocks."""
        entry = self._open[fetched.number]
        entry.transports.append(fetched.transport)
        if len(entry.transports) < self._workers:
            return None
        del self._open[fetched.number]
        for other in self._open.values():
            if other.copy.incoming.source.boot_id == entry.copy.incoming.source.boot_id:
                other.since = now
        return entry.copy, entry.transports

    def stalled(self, now: float) -> list[Copy]:
        return [entry.copy for entry in self._open.values() if now - entry.since > SILENCE_SECONDS]
