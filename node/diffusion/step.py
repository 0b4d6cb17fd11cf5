"""What the image scheduler asks of the runner, and what it gets back. Steps run in the order they were planned."""

from msgspec import Struct

from adapter.results import Picture, Preview
from adapter.roles import Stage
from adapter.work import ImageWork


class ImageRow(Struct):
    task: str
    work: ImageWork
    stage_output: bytes | None = None  # from the previous stage; None for the first stage
    save: bool = False  # return a checkpoint of the image after this denoising step


class ImageStep(Struct):
    """One call of one stage. The rows of a denoising step have one size, and each advances by one model call."""

    stage: Stage
    rows: list[ImageRow]
    lora: int | None = None  # the slot of the adapter that all its rows have


class ImageResult(Struct):
    stage_output: bytes | None = None  # set when the stage ends: the next stage's input
    picture: Picture | None = None  # set when the last stage ends
    done: int = 0  # denoising calls made so far, by earlier attempts too
    left: int = 0  # denoising calls still to make
    checkpoint: bytes | None = None
    preview: Preview | None = None
    error: str | None = None  # the pipeline refuses this row's arguments; the other rows go on
