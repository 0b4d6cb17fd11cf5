"""The fields of the image routes, and the work that they ask for."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from adapter.card import ImageCard
from adapter.work import ImageWork
from router import limits
from router.api.body import Unsupported
from router.api.openai import image_files
from router.api.openai.diffusion_body import DiffusionBody, Percent, fit, require
from router.errors import invalid
from router.generate.seeds import seeds
from router.settings import ImageLimits

_STEP_FACTORS = {"low": 0.5, "high": 1.5, "hd": 1.5, "xhigh": 2.0, "max": 2.0}  # of the default step count


class ImageBody(DiffusionBody, kw_only=True):
    unsupported: ClassVar[Unsupported] = {
        "background": ("auto", "opaque"),
        "frame_count": (1, "1"),
        "generator_device": ("cpu",),
        "input_fidelity": ("low",),
        "lora": (),
        "mask_image": (),  # refused as a string; a file of this name is taken as `mask`
        "style": (),
        "svg": (),
    }

    n: Annotated[int, Meta(ge=1, le=limits.IMAGES)] = 1
    quality: Literal["auto", "standard", "low", "medium", "high", "hd", "xhigh", "max"] = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Percent = 100
    stream: bool = False
    partial_images: Annotated[int, Meta(ge=0, le=limits.PREVIEWS)] = 0
    strength: Annotated[float, Meta(gt=0, le=1)] | None = None

    def works(self, card: ImageCard, bounds: ImageLimits, uploads: dict[str, bytes]) -> list[ImageWork]:
        """One work for each image. Decoding uploads is slow, so with any, call this in a thread pool."""
        if self.stream and self.response_format == "url":
            raise invalid("response_format", 'must be "b64_json" in a stream.')
        if self.partial_images and not self.stream:
            raise invalid("partial_images", "needs `stream` to be true.")
        if self.strength is not None and not uploads:
            raise invalid("strength", "applies only to /v1/images/edits.")
        if card.needs_image and not uploads:
            raise invalid("model", "only edits pictures. Send one to /v1/images/edits.")
        options = self._options(card, strength=self.strength, **uploads)
        if self.partial_images:
            require(card, "previews", "partial_images")

        steps, size = self._steps(card, bounds.steps, _STEP_FACTORS.get(self.quality, 1.0)), self._size(card, bounds)
        if uploads:
            size, pixels = _read_uploads(card, bounds, size, uploads)
            options |= pixels
        width, height = size or fit(card, bounds, card.width, card.height)
        return [
            ImageWork(self.prompt, width, height, steps, seed, previews=self.partial_images, **options)
            for seed in seeds(self.seed, self.n)
        ]


def _read_uploads(
    card: ImageCard, bounds: ImageLimits, size: tuple[int, int] | None, uploads: dict[str, bytes]
) -> tuple[tuple[int, int], dict[str, bytes]]:
    image = image_files.decode(uploads["image"], "image")
    size = size or fit(card, bounds, image.width, image.height)
    pixels = {"image": image_files.rgb(image, size)}
    if "mask" in uploads:
        mask = image_files.decode(uploads["mask"], "mask")
        if mask.size != image.size:
            raise invalid(
                "mask", f"is {mask.width}x{mask.height}, but must match the image's {image.width}x{image.height}."
            )
        pixels["mask"] = image_files.repaint(mask, size)
    elif "mask" in card.options and image_files.is_transparent(image):
        pixels["mask"] = image_files.repaint(image, size)
    return size, pixels
