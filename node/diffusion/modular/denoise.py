"""The denoise stage: diffusers' own loop, which pauses before each of its steps but the first."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from diffusers.modular_pipelines import LoopSequentialPipelineBlocks
from torch import Tensor

from node.diffusion.modular.call import Call
from node.diffusion.modular.checkpoint import LoopState
from node.diffusion.modular.definition import walk
from node.diffusion.modular.pausing import pause
from node.diffusion.step import OVERFLOW, ImageResult, ImageRow

log = logging.getLogger(__name__)


class Denoising:
    """To resume, it runs the blocks from their start, skips the steps that were done, and restores the rest."""

    def __init__(self, call: Call, row: ImageRow) -> None:
        self._call, self._row = call, row
        self._done = self._steps = self._resume_at = 0
        self._changes: dict[Any, Any] = {}
        self._first_loop: Any = None
        self._loop_state: LoopState

    def run(self) -> ImageResult:
        blocks = copy.deepcopy(self._call.blocks)
        inner = (block for top in blocks for block in walk(top))
        loops: list[Any] = [block for block in inner if isinstance(block, LoopSequentialPipelineBlocks)]
        for loop in loops:
            loop.set_progress_bar_config(disable=True)
            loop.loop_step = partial(self._step, id(loop), loop.loop_step)
        try:
            self._call.run(blocks)
        finally:
            for loop in loops:
                del loop.loop_step  # a cycle, which would keep the tensors until a full collection
        if isinstance(latents := self._call.state.get("latents"), Tensor) and not latents.isfinite().all():
            return ImageResult(error=OVERFLOW)
        return ImageResult(stage_output=self._call.stage_output(), done=self._done)

    def _step(self, loop: int, loop_step: Callable[..., Any], pipeline: Any, block_state: Any, **at: Any) -> Any:
        if not self._done:
            self._begin(loop, block_state)
        elif self._done == self._resume_at:
            self._loop_state.restore(self._changes)
            self._changes = {}
        elif self._done > self._resume_at:
            # A later loop starts from all that the first has made, which its own changes don't hold.
            saves = self._row.save and loop == self._first_loop and self._done < self._steps
            checkpoint = self._loop_state.save(self._done) if saves else None
            left = max(1, self._steps - self._done)
            self._row = pause(ImageResult(done=self._done, left=left, checkpoint=checkpoint))
        self._done += 1
        return loop_step(pipeline, block_state, **at) if self._done > self._resume_at else (pipeline, block_state)

    def _begin(self, loop: int, block_state: Any) -> None:
        work, timesteps = self._call.work, block_state["timesteps"]
        self._first_loop, self._steps = loop, work.steps if timesteps is None else len(timesteps)
        self._loop_state = LoopState(work, self._call.pipeline, block_state)
        if work.checkpoint is not None:
            try:
                self._resume_at, self._changes = self._loop_state.read(work.checkpoint, self._steps)
            except ValueError as error:
                # Starting over from the seed gives the same result, and costs only time.
                log.warning("Task %s starts again without its checkpoint: %s", self._row.task, error)
