"""Drives runners through a modular pipeline's stages, each of which may take many steps."""

from unittest import mock

import numpy as np

from adapter.roles import Stage
from adapter.work import Clip, ImageWork
from node.diffusion.step import ImageResult, ImageRow
from node.diffusion.video_writer import VideoWriter
from tests.node.diffusion.ranks import Ranks, work


def video(prompt: str = "a kite", *, frames: int = 9, fps: float = 16, **options) -> ImageWork:
    return work(prompt, clip=Clip(frames, fps), **options)


def steps(ranks: Ranks, work: ImageWork, task: str = "task", save: bool = False):
    """Yields each step's stage and result, so that a test can take turns between works."""
    row = ImageRow(task, work, save=save)
    for stage in work.stages:
        result = ImageResult(left=1)
        while result.left:
            [result] = ranks.run(stage, [row])
            assert result.error is None, result.error
            yield stage, result
        row.stage_output = result.stage_output


def pixels(*runs) -> list[np.ndarray]:
    """Runs these `steps` in turn. For each, its picture, or its frames as they were before compression."""
    made, running, write = [[] for _ in runs], dict(enumerate(runs)), VideoWriter.write

    def record(writer, frame):
        made[index].append(np.asarray(frame))
        write(writer, frame)

    with mock.patch.object(VideoWriter, "write", record):
        while running:
            for index, run in list(running.items()):
                stage, result = next(run)
                if picture := result.picture:
                    made[index] = np.frombuffer(picture.pixels, np.uint8).reshape(picture.height, picture.width, 3)
                if stage is Stage.VAE and not result.left:
                    del running[index]
    return list(map(np.asarray, made))
