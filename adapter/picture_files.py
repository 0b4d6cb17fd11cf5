"""Reads picture files as they look. Routers check them by this, and ranks get their pixels from it."""

import io
from collections.abc import Sequence

from PIL import Image, ImageOps

from adapter.vision import Size

MAX_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "GIF", "WebP")


class BadPicture(ValueError):
    """Its message completes a sentence that begins with the file's name."""


def decode(file: bytes, formats: Sequence[str] = FORMATS) -> Image.Image:
    """The first frame, upright, in RGB or RGBA with 8 bits a channel."""
    too_large = BadPicture(f"has more than {MAX_PIXELS} pixels. Scale it down.")
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=list(formats))  # this reads only the header
        fits = image.width * image.height <= MAX_PIXELS
        if fits:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # Pillow's decoders raise many kinds of error on a damaged file
        raise BadPicture(f"is not a whole {', '.join(formats[:-1])} or {formats[-1]} file.") from None
    if not fits:
        raise too_large
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip rather than scale
        image = image.point(lambda value: value / 257).convert("L")
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def as_seen(file: bytes, size: Size) -> Image.Image:
    """In RGB, on the white of a page. Dropping the alpha would show the colours that transparent pixels hide."""
    image = decode(file)
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return image.resize(size, Image.Resampling.LANCZOS)
