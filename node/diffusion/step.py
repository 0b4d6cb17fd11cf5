"""What the image scheduler asks of the runner, and what it gets back. Steps run in the order they were planned."""

from msgspec import Struct

from adapter.results import Picture, Preview
from adapter.roles import Stage
from adapter.work import ImageWork


class ImageRow(Struct):
    task: str
    work: ImageWork
    stage_output: bytes | None = None  # what the stage before gave; None if there is none
    save: bool = False  # give a checkpoint of where this denoising step leaves the image


class ImageStep(Struct):
    """One call of one stage. The rows of a denoising step have one size, and each advances by one model call."""

    stage: Stage
    rows: list[ImageRow]


class ImageResult(Struct):
    stage_output: bytes | None = None  # the stage is over, and this goes to the next
    picture: Picture | None = None  # the last stage is over
    done: int = 0  # denoising calls made so far, by earlier attempts too
    left: int = 0  # and those still to make
    checkpoint: bytes | None = None
    preview: Preview | None = None
    error: str | None = None  # the pipeline refuses this row's arguments; the other rows go on
