"""The copies that a lead has shared out among its rank's workers. A plain state machine."""

from dataclasses import dataclass, field

from adapter.handoff import Fetched
from node.handoff.state import SILENCE_SECONDS, Copy


@dataclass
class _Open:
    copy: Copy
    since: float  # when it began, or when its source last delivered
    transports: list[str | None] = field(default_factory=list)  # of the workers that have finished


class Fetches:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._open: dict[int, _Open] = {}
        self._count = 0

    def __len__(self) -> int:
        return len(self._open)

    def begin(self, copy: Copy, now: float) -> int:
        self._count += 1
        self._open[self._count] = _Open(copy, now)
        return self._count

    def on_fetched(self, fetched: Fetched, now: float) -> tuple[Copy, list[str | None]] | None:
        """Even a copy that has failed ends only with its last worker, since the others still write to its blocks."""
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
