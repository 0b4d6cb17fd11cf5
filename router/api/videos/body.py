"""The fields of POST /v1/videos, and the work that they ask for."""

import math
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from adapter import picture_files
from adapter.card import ImageCard, VideoCard
from adapter.work import MAX_FPS, Clip, ImageWork
from router.api.body import Unsupported
from router.api.openai import image_files
from router.api.openai.diffusion_body import DiffusionBody, Percent, Scale, fit
from router.errors import invalid
from router.generate.conversation import PicturePart
from router.generate.seeds import seeds
from router.settings import HttpSettings, VideoLimits

REFERENCE = "input_reference"


class Reference(Struct):
    image_url: str | None = None


class VideoBody(DiffusionBody, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        "boundary_ratio": (),
        "flow_shift": (),
        "generator_device": ("cpu",),
        "input_reference[file_id]": (),
        "lora": (),
        "n": (1, "1"),
        "output_format": ("mp4",),
        "strength": (),
    }

    input_reference: Reference | str | None = None  # in a form, it is a file
    seconds: Annotated[float, Meta(gt=0, le=86_400)] | None = None
    num_frames: Annotated[int, Meta(ge=1)] | None = None
    fps: Annotated[float, Meta(ge=1, le=MAX_FPS)] | None = None
    guidance_scale_2: Scale | None = None
    output_compression: Percent = 85

    @property
    def reference(self) -> PicturePart | None:
        if (given := self.input_reference) is None:
            return None
        if isinstance(given, str):
            return PicturePart(url=given, path=REFERENCE)
        if given.image_url is None:
            raise invalid(REFERENCE, "needs an `image_url`, such as a data URL. This server keeps no files.")
        return PicturePart(url=given.image_url, path=REFERENCE)

    def work(self, card: ImageCard, settings: HttpSettings, file: bytes | None) -> ImageWork:
        """`file` is the reference. Decoding a picture is slow, so call this in a thread pool."""
        assert card.video
        options = self._options(card, guidance_scale_2=self.guidance_scale_2)
        steps, size = self._steps(card, settings.videos.steps), self._size(card, settings.images)
        fps = self.fps or card.video.fps
        frames = self._frames(card.video, fps, settings.videos)
        image = None
        if file is not None:
            image = image_files.decode(file, REFERENCE)
        elif card.needs_image:
            raise invalid(REFERENCE, "is required: this model starts from a picture.", "missing_required_parameter")
        # With no size, a video has the model's usual area, in the shape of its picture.
        shape = math.sqrt(image.width / image.height * card.height / card.width) if image else 1
        usual = max(round(card.width * shape), 1), max(round(card.height / shape), 1)
        width, height = size or fit(card, settings.images, *usual)
        if width * height * frames > (most := settings.videos.pixels):
            asked = f"is {width}x{height}, which in {frames} frames makes {width * height * frames} pixels"
            raise invalid("size", f"{asked}, and the limit is {most}. Ask for a smaller or a shorter video.")
        pixels = picture_files.as_seen(file, (width, height)).tobytes() if file else None
        [seed], clip = seeds(self.seed, 1), Clip(frames, fps, self.output_compression)
        return ImageWork(self.prompt, width, height, steps, seed, image=pixels, clip=clip, **options)

    def _frames(self, card: VideoCard, fps: float, bounds: VideoLimits) -> int:
        """`num_frames` goes before `seconds`, which some clients always send."""
        step = card.frame_step
        if self.num_frames is not None:
            param, frames = "num_frames", self.num_frames
        elif self.seconds is not None:
            param, frames = "seconds", max(round(self.seconds * fps / step), 1) * step + 1
        else:
            return (min(card.frames, bounds.frames) - 1) // step * step + 1
        if frames > bounds.frames:
            raise invalid(param, f"asks for {frames} frames, and the limit is {bounds.frames}.")
        if extra := (frames - 1) % step:
            nearest = f"{frames - extra} or {frames - extra + step}"
            raise invalid(param, f"is {frames}, but this model makes a multiple of {step}, plus 1. Give {nearest}.")
        return frames
