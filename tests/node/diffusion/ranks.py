"""Drives runners through a work's stages, as the ranks of a cluster would."""

from functools import cache
from pathlib import Path

import numpy as np

from adapter.results import Picture
from adapter.roles import Role, Stage
from adapter.work import ImageWork
from node.diffusion.runner import ImageRunner
from node.diffusion.step import ImageResult, ImageRow, ImageStep
from node.settings import ModelSettings, WorkerSpec

WIDTH, HEIGHT = 48, 32
PHOTO = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8).tobytes()
# A slanted edge with grey in it, which lines up with no latent.
MASK = (np.add.outer(3 * np.arange(HEIGHT), 7 * np.arange(WIDTH)) - 70).clip(0, 255).astype(np.uint8).tobytes()


def work(prompt: str = "a lighthouse", *, steps: int = 4, seed: int = 1, **options) -> ImageWork:
    return ImageWork(prompt, **{"width": WIDTH, "height": HEIGHT} | options, steps=steps, seed=seed)


def runner(folder: Path, role: Role = Role.MIXED, device: str = "cpu", **settings) -> ImageRunner:
    return ImageRunner(folder, ModelSettings(**{"dtype": "float32"} | settings), WorkerSpec(role=role, device=device))


class Ranks:
    def __init__(self, encode: ImageRunner, denoise: ImageRunner, vae: ImageRunner) -> None:
        self.runners = {Role.ENCODE: encode, Role.DENOISE: denoise, Role.VAE: vae}
        self.lora = None  # the slot that steps name

    def run(self, stage: Stage, rows: list[ImageRow]) -> list[ImageResult]:
        return self.runners[stage.role].run(ImageStep(stage, rows, self.lora))

    def encode(self, works: list[ImageWork]) -> list[ImageRow]:
        """Rows that are ready to be denoised."""
        rows = [ImageRow(f"task-{index}", each) for index, each in enumerate(works)]
        for stage in (Stage.VAE_ENCODE, Stage.ENCODE):
            due = [row for row in rows if stage in row.work.stages]
            for row, result in zip(due, self.run(stage, due), strict=True):
                assert result.error is None, result.error
                row.stage_output = result.stage_output
        return rows

    def denoise(self, rows: list[ImageRow]) -> list[list[ImageResult]]:
        """Every result of every row. One more row joins the batch at each step."""
        history: dict[str, list[ImageResult]] = {row.task: [] for row in rows}
        waiting, running = list(rows), []
        while waiting or running:
            running += waiting[:1]
            del waiting[:1]
            for row, result in zip(running, self.run(Stage.DENOISE, running), strict=True):
                history[row.task].append(result)
            running = [row for row in running if history[row.task][-1].left]
        return list(history.values())

    def decode(self, rows: list[ImageRow], history: list[list[ImageResult]]) -> list[Picture]:
        assert [results[-1].error for results in history] == [None] * len(rows)
        last = [
            ImageRow(row.task, row.work, results[-1].stage_output) for row, results in zip(rows, history, strict=True)
        ]
        decoded = self.run(Stage.VAE, last)
        assert [result.error for result in decoded] == [None] * len(rows)
        return [result.picture for result in decoded]

    def draw(self, works: list[ImageWork]) -> list[Picture]:
        rows = self.encode(works)
        return self.decode(rows, self.denoise(rows))


@cache
def staged(folder: Path, **settings) -> Ranks:
    return Ranks(*(runner(folder, role, **settings) for role in (Role.ENCODE, Role.DENOISE, Role.VAE)))


@cache
def mixed(folder: Path, **settings) -> Ranks:
    return Ranks(*[runner(folder, **settings)] * 3)
