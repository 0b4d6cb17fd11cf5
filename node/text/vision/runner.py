"""Runs the steps that encode a picture. The processor runs before them, on other threads."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

import torch

from adapter.picture_files import as_seen
from adapter.vision import Expansion, PictureFormat, PromptPicture, Size
from node.kernels.pictures import Wiring
from node.text.step import NOT_FINITE, RowResult, TextStep
from node.text.vision.embeddings import EmbeddingFormat

if TYPE_CHECKING:  # importing transformers takes seconds
    from node.text.vision.tower import Processed, Tower


class PictureRunner:
    """An encode rank's runner, and part of any other rank's that takes pictures."""

    max_in_flight = 1

    def __init__(self, tower: "Tower", wiring: Wiring, speed: float) -> None:
        self.tower, self.format = tower, EmbeddingFormat(wiring, tower.dtype)
        self.speed = speed  # at start-up, in tokens a second
        self._threads = ThreadPoolExecutor(2, "processor")
        self._processed: dict[str, Future[Processed]] = {}  # each task's next picture

    def expand(self, size: Size) -> Future[tuple[PictureFormat, Expansion]]:
        return self._threads.submit(self.tower.expand, size)

    def prepare(self, task: str, picture: PromptPicture) -> Future["Processed"]:
        self._processed[task] = self._threads.submit(lambda: self.tower.process(as_seen(picture.file, picture.size)))
        return self._processed[task]

    def release(self, task: str) -> None:
        if future := self._processed.pop(task, None):
            future.cancel()

    def overlaps(self, step: TextStep) -> bool:
        return False

    def launch(self, step: TextStep) -> Callable[[], list[RowResult]]:
        [row] = step.rows
        return partial(self._encode, self._processed.pop(row.task).result())

    @torch.inference_mode()
    def _encode(self, processed: "Processed") -> list[RowResult]:
        wiring, span = self.format.wiring, slice(processed.start, processed.end)
        arguments = self.tower.run(processed).arguments
        embeddings = arguments["inputs_embeds"][0, span]
        features = torch.nn.functional.pad(embeddings, (0, wiring.features - wiring.width))
        if wiring.deep_layers:
            is_slot = (processed.inputs["input_ids"][0, span] == wiring.slot).to(features.device)
            features[is_slot, wiring.width :] = torch.cat(arguments[wiring.deep_argument], dim=1).to(features.dtype)
        if not features.isfinite().all():
            return [RowResult(error=NOT_FINITE)]
        return [RowResult(embeddings=self.format.pack(processed.positions[:, span] - processed.start, features))]
