import io
from contextlib import closing

import av
import numpy as np
from PIL import Image

from adapter.work import Clip
from node.diffusion.video_writer import VideoWriter


def written(clip, pictures):
    with closing(VideoWriter(clip)) as writer:
        for picture in pictures:
            writer.write(picture)
        return writer.finish().file


def test_the_file_is_one_that_browsers_play_and_seek_in_with_its_colours():
    colours = [(200, 30 + 2 * index, 60) for index in range(65)]
    file = written(Clip(65, 16, quality=100), (Image.new("RGB", (48, 32), colour) for colour in colours))
    assert file.index(b"moov") < file.index(b"mdat")
    with av.open(io.BytesIO(file)) as container:
        stream = container.streams.video[0]
        assert (stream.name, stream.pix_fmt, stream.profile, stream.average_rate) == ("h264", "yuv420p", "High", 16)
        assert stream.duration * stream.time_base == 65 / 16
        frames = list(container.decode(stream))
    assert np.diff([*(index for index, frame in enumerate(frames) if frame.key_frame), 65]).max() <= 32
    assert np.abs(np.array([frame.to_ndarray(format="rgb24")[9, 9] for frame in frames]) - colours).max() <= 4


def test_a_lower_quality_gives_a_smaller_file():
    noise = np.random.default_rng(0).integers(0, 256, (5, 64, 64, 3), dtype=np.uint8)
    low, high = (len(written(Clip(5, 29.97, quality), map(Image.fromarray, noise))) for quality in (0, 100))
    assert 4 * low < high
