"""Reads picture files as they look. Routers check them by this, and ranks get their pixels from it."""

import io
from collections.abc import Sequence
from contextlib import suppress

from PIL import Image, ImageCms, ImageOps

from adapter.vision import Size

MAX_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "GIF", "WebP")


class BadPicture(ValueError):
    """Its message completes a sentence that begins with the file's name."""


def decode(file: bytes, formats: Sequence[str] = FORMATS) -> Image.Image:
    """The first frame, upright, in RGB or RGBA with 8 bits a channel."""
    return _to_rgb(_open(file, formats))


def as_seen(file: bytes, size: Size) -> Image.Image:
    """In sRGB, on the white of a page. Dropping the alpha would show the colours that transparent pixels hide."""
    image = _to_srgb(_open(file, FORMATS))
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return image.resize(size, Image.Resampling.LANCZOS)


def _open(file: bytes, formats: Sequence[str]) -> Image.Image:
    too_large = BadPicture(f"has more than {MAX_PIXELS} pixels. Scale it down.")
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=list(formats))  # this reads only the header
        fits = image.width * image.height <= MAX_PIXELS
        if fits:
            image.load()
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # Pillow's decoders raise many kinds of error on a damaged file
        raise BadPicture(f"is not a whole {', '.join(formats[:-1])} or {formats[-1]} file.") from None
    if not fits:
        raise too_large
    with suppress(Exception):  # viewers show a picture whose EXIF is damaged; Pillow turns it before rewriting the tags
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip rather than scale
        image = image.point(lambda value: value / 257).convert("L")
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _to_srgb(image: Image.Image) -> Image.Image:
    """By its colour profile, such as a phone's Display P3. One that is damaged, or is for greys, is ignored."""
    if profile := image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError):
            source = image if image.mode == "CMYK" else _to_rgb(image)
            mode, srgb = "RGBA" if source.mode == "RGBA" else "RGB", ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(source, io.BytesIO(profile), srgb, outputMode=mode) or source
    return _to_rgb(image)
