"""Compresses a video's frames as they come, into an MP4 that browsers play and seek in."""

import io
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

import av
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image, ImageOps

from adapter.results import Video
from adapter.wire import MAX_FRAME
from adapter.work import Clip

_FILE_BYTES = MAX_FRAME // 2  # the bit rate is capped to keep within this, since a file travels in one message
_KEYFRAME_SECONDS = 2  # a player seeks to a keyframe, and decodes from there
# H.264's rate factors at the qualities 0 and 100. A factor of 0 would be lossless, which browsers don't play.
_WORST, _BEST = 51, 12
_BT709 = 1  # FFmpeg's number for these primaries, this transfer function and this matrix
_THUMBNAIL_SIDE, _SPRITE_SIDE, _SPRITES = 640, 160, 10


class VideoWriter:
    def __init__(self, clip: Clip, threads: int = 1) -> None:
        self._clip, self._written = clip, 0
        self._folder = TemporaryDirectory(prefix="baton-video-")
        # "faststart" moves the index before the frames, by reading the file again, so it has to be one with a name.
        self._path = Path(self._folder.name) / "video.mp4"
        self._container = av.open(self._path, "w", options={"movflags": "faststart"})
        rate = Fraction(clip.fps).limit_denominator(1001)
        kilobits = min(int(_FILE_BYTES * 8 / 1000 / (clip.frames / rate + 1)), 200_000)  # in each second
        options = {
            "crf": _WORST + (_BEST - _WORST) * clip.quality / 100,
            "maxrate": f"{kilobits}k",
            "bufsize": f"{kilobits}k",
            "g": max(1, round(_KEYFRAME_SECONDS * rate)),
            "preset": "veryfast",  # slower ones hold more frames, to look ahead
            "threads": threads,
        }
        self._stream = self._container.add_stream("libx264", rate, {name: str(each) for name, each in options.items()})
        codec = self._stream.codec_context
        codec.pix_fmt, codec.color_range = "yuv420p", ColorRange.MPEG
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        self._thumbnail = b""
        self._sprites: list[Image.Image] = []

    def write(self, picture: Image.Image) -> None:
        if not self._written:
            self._stream.width, self._stream.height = picture.size
            self._thumbnail = _file_of(_shrunk(picture, _THUMBNAIL_SIDE), "WEBP")
        if len(self._sprites) < _SPRITES and self._written * _SPRITES >= len(self._sprites) * self._clip.frames:
            self._sprites.append(_shrunk(picture, _SPRITE_SIDE))
        frame = av.VideoFrame.from_image(picture).reformat(  # type: ignore[no-untyped-call]
            format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
        )
        frame.pts = self._written
        self._container.mux(self._stream.encode(frame))
        self._written += 1

    def finish(self) -> Video:
        self._container.mux(self._stream.encode(None))
        self._container.close()
        width, height = self._sprites[0].size
        sheet = Image.new("RGB", (width * len(self._sprites), height))
        for index, sprite in enumerate(self._sprites):
            sheet.paste(sprite, (index * width, 0))
        return Video(self._written, self._path.read_bytes(), self._thumbnail, _file_of(sheet, "JPEG"))

    def close(self) -> None:
        with self._folder:
            self._container.close()


def _shrunk(picture: Image.Image, side: int) -> Image.Image:
    return ImageOps.contain(picture, (side, side)) if max(picture.size) > side else picture


def _file_of(picture: Image.Image, format: str) -> bytes:
    file = io.BytesIO()
    picture.save(file, format, quality=85)
    return file.getvalue()
