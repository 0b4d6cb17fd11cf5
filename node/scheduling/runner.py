"""What the step loop asks of a model, whatever its device."""

from collections.abc import Callable
from typing import Any, Protocol


class Runner(Protocol):
    @property
    def max_in_flight(self) -> int:
        """Steps that may be launched and not yet collected: a pipeline's stages, 2 with overlap scheduling, or 1."""

    def launch(self, step: Any) -> Callable[[], list[Any]]:
        """Starts a step. The function that it returns waits for the step to end, and gives a result for each row."""

    def overlaps(self, step: Any) -> bool:
        """Whether this step can be launched before the previous one has been collected."""

    def release(self, task: str) -> None:
        """Forgets a task that has ended."""
