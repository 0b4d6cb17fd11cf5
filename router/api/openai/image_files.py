"""Image files to pixels, and back. These run in a thread pool, where Pillow's codecs release the GIL."""

import io

from PIL import Image, ImageChops

from adapter import picture_files
from adapter.results import Picture
from router.errors import invalid

_FORMATS = ("PNG", "JPEG", "WebP")


def encode(picture: Picture, format: str, quality: int) -> bytes:
    image = Image.frombytes("RGB", (picture.width, picture.height), picture.pixels)
    file = io.BytesIO()
    # Generated images are noisy: harder PNG compression takes several times as long and saves little.
    image.save(file, format, quality=quality, compress_level=1)
    return file.getvalue()


def media_type(file: bytes) -> str:
    """The content type of a file that `encode` wrote."""
    return {b"\x89P": "image/png", b"\xff\xd8": "image/jpeg", b"RI": "image/webp"}[file[:2]]


def decode(file: bytes, param: str) -> Image.Image:
    """An upload, upright and with 8 bits a channel."""
    try:
        return picture_files.decode(file, _FORMATS)
    except picture_files.BadPicture as why:
        raise invalid(param, str(why)) from None


def is_transparent(image: Image.Image) -> bool:
    return image.mode == "RGBA" and image.getchannel("A").histogram()[0] > 0


def rgb(image: Image.Image, size: tuple[int, int]) -> bytes:
    return image.convert("RGB").resize(size, Image.Resampling.LANCZOS).tobytes()


def repaint(mask: Image.Image, size: tuple[int, int]) -> bytes:
    """255 for each pixel to repaint: where alpha is 0 (OpenAI), or with no such pixel, where white (diffusers)."""
    marks = ImageChops.invert(mask.getchannel("A")) if is_transparent(mask) else mask.convert("L")
    threshold = 255 if is_transparent(mask) else 128
    return marks.resize(size, Image.Resampling.NEAREST).point(lambda value: 255 * (value >= threshold)).tobytes()
