"""What a model gives for a request. These travel unchanged from the runner to the HTTP layer."""

from msgspec import Struct

from adapter.roles import Stage


class Score(Struct, frozen=True, array_like=True):
    """Log-probabilities under the model itself, before temperature, penalties and masks."""

    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, best first
    rank: int | None = None  # the token's place among all, where the likeliest is 1; an older rank doesn't say


class Token(Struct, frozen=True, tag=True, array_like=True):
    id: int
    score: Score | None = None


class PromptScores(Struct, frozen=True, tag=True, array_like=True):
    scores: list[Score]  # of each prompt token but the first
    more: bool = False  # from a rank that was asked for parts: these are not the last


class Embedding(Struct, frozen=True, tag=True, array_like=True):
    values: list[float]


class Picture(Struct, frozen=True, tag=True, array_like=True):
    width: int
    height: int
    pixels: bytes  # height x width x RGB
    flagged: bool = False  # the safety checker blacked it out


class Preview(Struct, frozen=True, tag=True, array_like=True):
    index: int
    latents: bytes  # opaque; `ImageWork.latents` turns them into a picture


class Progress(Struct, frozen=True, tag=True, array_like=True):
    """Of a video."""

    stage: Stage
    share: float  # of that stage that is done, from 0 to 1


class Video(Struct, frozen=True, tag=True, array_like=True):
    frames: int
    file: bytes  # MP4
    thumbnail: bytes  # WebP
    spritesheet: bytes  # JPEG


Result = Token | PromptScores | Embedding | Picture | Preview | Progress | Video
