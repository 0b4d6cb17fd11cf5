"""What a transport does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from node.handoff.spans import Spans

IDLE_SECONDS = 30.0


class Transport(ABC):
    """Joins this worker to one of a sender's. It moves bytes as they are, whatever the order of the pages."""

    name: str

    @abstractmethod
    def read(self, pages: Sequence[int], into: Sequence[int], ticket: bytes) -> None:
        """Copies the cells that the two workers share. Raises ValueError or OSError if it can't.

        Either way, nothing more is written once the call has ended.
        """

    @abstractmethod
    def read_spans(self, sources: Spans, targets: Spans, ticket: bytes) -> None:
        """As `read`, but of any bytes. The two have the same sizes."""

    def is_stale(self, idle_seconds: float) -> bool:
        """Whether to close it, since an open transport may keep a dead peer's memory allocated."""
        return idle_seconds > IDLE_SECONDS

    @abstractmethod
    def close(self) -> None: ...
