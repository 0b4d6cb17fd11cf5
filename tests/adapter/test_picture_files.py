"""Files as people save them read as they look."""

import io
import struct
import zlib

import pytest
from PIL import Image, ImageChops, ImageCms, ImageStat

from adapter.picture_files import BadPicture, as_seen, decode

SIZE = 48, 32
FLAG = Image.new("RGB", SIZE, "white")
FLAG.paste((128, 128, 128), (0, 0, 16, 16))
FLAG.paste((0, 0, 0), (32, 16, 48, 32))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(FLAG.rotate(90, expand=True), "JPEG", exif=exif)


def sideways_with_a_bad_tag():
    """Its resolution is a text, which Pillow reads but can't write."""
    tags = struct.pack("<HHIIHHI4s", 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72")
    return saved(
        FLAG.rotate(90, expand=True), "JPEG", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    )


def display_p3():
    """sRGB's profile, which has the same curve, with other primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {b"r": (0.5151, 0.2412, -0.0011), b"g": (0.2920, 0.6922, 0.0419), b"b": (0.1571, 0.0666, 0.7841)}
    for name, xyz in primaries.items():
        [at] = struct.unpack_from(">I", profile, profile.index(name + b"XYZ") + 4)
        struct.pack_into(">3i", profile, at + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def white_made_transparent():
    """With black under it, as editors leave it."""
    alpha = FLAG.convert("L").point(lambda value: 255 * (value < 255))
    return Image.merge("RGBA", (*ImageChops.darker(FLAG, alpha.convert("RGB")).split(), alpha))


FILES = {
    "phone": sideways,
    "bad tag": sideways_with_a_bad_tag,
    "bad exif": lambda: saved(FLAG, exif=b"not a TIFF header"),
    "bad profile": lambda: saved(FLAG, "JPEG", icc_profile=b"none"),
    "profile of another mode": lambda: saved(FLAG.convert("CMYK"), "JPEG", icc_profile=display_p3()),
    "transparent with a profile": lambda: saved(white_made_transparent(), icc_profile=display_p3()),
    "cmyk": lambda: saved(FLAG.convert("CMYK"), "JPEG"),
    "grey": lambda: saved(FLAG.convert("L")),
    "16 bits": lambda: saved(FLAG.convert("I").point(lambda value: value * 257).convert("I;16")),
    "palette": lambda: saved(FLAG.quantize(3)),
    "transparent": lambda: saved(white_made_transparent()),
    "transparent grey": lambda: saved(white_made_transparent().convert("LA")),
    "transparent gif": lambda: saved(white_made_transparent(), "GIF"),
    **{
        f"several frames of {kind}": lambda kind=kind: saved(
            FLAG, kind, save_all=True, append_images=[Image.new("RGB", SIZE, "red")]
        )
        for kind in ("GIF", "PNG", "WEBP", "MPO")
    },
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_as_it_looks(name):
    file = FILES[name]()
    assert decode(file).size == SIZE
    assert max(ImageStat.Stat(ImageChops.difference(as_seen(file, SIZE), FLAG)).mean) < 2


@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "RGB"), ("PNG", "RGBA"), ("PNG", "P")])
def test_a_phones_colours_become_srgb(kind, mode):
    red = Image.new("RGB", SIZE, (234, 51, 35))  # sRGB's pure red, in Display P3
    file = saved(red.quantize() if mode == "P" else red.convert(mode), kind, icc_profile=display_p3())
    assert as_seen(file, SIZE).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=6)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8001, 10_000, 60_000])
def test_a_bomb_is_refused_from_its_header(side):
    file = bytearray(saved(FLAG))
    file[16:24] = struct.pack(">II", side, side)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    with pytest.raises(BadPicture, match="more than 64000000 pixels"):
        decode(bytes(file))


@pytest.mark.parametrize(
    "file", [b"", b"<svg/>", saved(FLAG)[:60], saved(FLAG, "JPEG")[:-30], saved(FLAG, "TIFF")], ids=len
)
def test_a_broken_or_foreign_file_is_refused(file):
    with pytest.raises(BadPicture, match="not a whole PNG, JPEG, GIF or WebP file"):
        decode(file)
