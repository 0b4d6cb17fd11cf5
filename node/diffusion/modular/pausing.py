"""Lets a stage stop in the middle of diffusers' own code, and go on in a later step.

Each stage of a task runs in a greenlet: a coroutine that needs no `yield` in the functions between. It runs on the
step loop's thread, and only while the step loop waits for it.
"""

from collections.abc import Callable

from greenlet import getcurrent, greenlet

from node.diffusion.step import ImageResult, ImageRow


class Pausable:
    def __init__(self, stage: Callable[[ImageRow], ImageResult]) -> None:
        self._greenlet = greenlet(stage)

    @property
    def ended(self) -> bool:
        return bool(self._greenlet.dead)

    def advance(self, row: ImageRow) -> ImageResult:
        """Runs until the stage pauses, returns or raises."""
        result: ImageResult = self._greenlet.switch(row)
        return result

    def close(self) -> None:
        """Unwinds a paused stage, which frees its tensors and files."""
        self._greenlet.throw()


def pause(result: ImageResult) -> ImageRow:
    """Ends the step with this result, and returns the row of the task's next step."""
    step_loop = getcurrent().parent
    assert step_loop is not None
    row: ImageRow = step_loop.switch(result)
    return row
