"""A tiny Wan on real ranks, behind two routers that share a store."""

import io
import os
import signal
from contextlib import closing

import av
import numpy as np
from PIL import Image

from adapter.work import Clip
from node.diffusion.video_writer import VideoWriter
from tests.node.diffusion.modular.checkpoints import reference, save_wan
from tests.node.diffusion.modular.films import video
from tests.node.diffusion.ranks import HEIGHT, PHOTO, WIDTH
from tests.processes import node, router, until

WORK = video(image=PHOTO, steps=30, seed=5)


def frames_of(file):
    with av.open(io.BytesIO(file)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode()], float)


def compressed(frames):
    with closing(VideoWriter(Clip(len(frames), 16, quality=100))) as writer:
        for frame in frames:
            writer.write(Image.fromarray(frame))
        return frames_of(writer.finish().file)


def test_a_video_outlives_its_denoise_rank_and_then_its_router(tmp_path, faults):
    folder, store = save_wan(tmp_path / "wan", image=True, experts=True), ("--store", tmp_path / "store")
    Image.frombytes("RGB", (WIDTH, HEIGHT), PHOTO).save(picture := tmp_path / "photo.png")
    with (
        node(folder, "encode=1,denoise=2,vae=1", "--dtype", "float32", env=faults.env) as ranks,
        router([ranks], *store) as first,
        router([ranks], *store) as second,
    ):
        expected = compressed(reference(folder, WORK))
        first.started().until_ranks(4)
        videos = second.started().until_ranks(4).client().videos
        extras = {"seed": WORK.seed, "num_inference_steps": WORK.steps, "num_frames": 9, "output_compression": 100}
        with faults.planted("hold", at=12):
            created = first.client().videos.create(
                prompt=WORK.prompt, size=f"{WIDTH}x{HEIGHT}", input_reference=picture, extra_body=extras
            )
            victim = faults.victim()
            until(lambda: videos.retrieve(created.id).progress == 36, "the other router sees step 12")
            os.kill(victim, signal.SIGSTOP)  # so that it takes no step while the next fault is planted
        with faults.planted("hold", at=15):
            os.kill(victim, signal.SIGKILL)
            faults.victim()
            # Without its checkpoint it would stand at step 15, which is 45%.
            until(lambda: videos.retrieve(created.id).progress > 45, "the other denoise rank has gone on")
            first.process.kill()
            until(lambda: second.metric("baton_requests_running"), "the second router has taken over")
        assert videos.poll(created.id, poll_interval_ms=20).status == "completed"
        made = frames_of(videos.download_content(created.id).content)
        assert made.shape == expected.shape and np.abs(made - expected).mean() < 1.5
        assert np.abs(made - expected[::-1]).mean() > 3, "the frames are too alike to tell"
        assert 0 < ranks.started().metric("baton_rank_denoise_steps_total") < 15 + 1 + WORK.steps
        assert second.metric("baton_video_frames_total") == 9
