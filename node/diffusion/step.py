"""What the image scheduler asks of the runner, and what it gets back. Steps run in the order they were planned."""

from msgspec import Struct

from adapter.results import Picture, Preview, Video
from adapter.roles import Stage
from adapter.work import ImageWork

OVERFLOW = "the image overflowed; lower the guidance, or serve the model with --dtype float32"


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
    picture: Picture | None = None  # this or the next is set when the last stage ends
    video: Video | None = None
    done: int = 0  # denoising calls made so far, by earlier attempts too; or pieces of a video in a vae stage
    left: int = 0  # those still to make
    checkpoint: bytes | None = None
    preview: Preview | None = None
    error: str | None = None  # the pipeline refuses this row's arguments; the other rows go on
