"""The denoise stage: one model call advances every row, each at its own timestep."""

import logging

import torch
from torch import Tensor

from node.diffusion import checkpoint
from node.diffusion.families.family import Family
from node.diffusion.stage_output import unpack
from node.diffusion.step import ImageResult, ImageRow
from node.diffusion.trajectory import Trajectory

log = logging.getLogger(__name__)

# What a sampler raises for a step count that it can't take, or for a forged history. Each fails only its own row.
REQUEST_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, RuntimeError)


def refusal(error: Exception, culprit: str = "sampler") -> ImageResult:
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
        raise error  # the device failed, not the request
    if isinstance(error, ValueError):
        return ImageResult(error=str(error))
    return ImageResult(error=f"the {culprit} fails with {error!r}; try another num_inference_steps or strength")


class Denoiser:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._trajectories: dict[str, Trajectory] = {}

    def run(self, rows: list[ImageRow]) -> list[ImageResult]:
        results: dict[str, ImageResult] = {}
        batch: list[tuple[ImageRow, Trajectory]] = []
        inputs: list[tuple[Tensor, float]] = []
        for row in rows:
            try:
                trajectory = self._trajectories.get(row.task) or self._begin(row)
                inputs += [trajectory.model_input()] * len(trajectory.conditions)
            except REQUEST_ERRORS as error:
                results[row.task] = refusal(error)
            else:
                batch.append((row, trajectory))
        if batch:
            results |= self._step(batch, inputs)
        for task, result in results.items():
            if not result.left:
                self.release(task)
        return [results[row.task] for row in rows]

    def release(self, task: str) -> None:
        self._trajectories.pop(task, None)

    def _begin(self, row: ImageRow) -> Trajectory:
        trajectory = Trajectory(self._family, row.work, unpack(row.stage_output))
        if row.work.checkpoint is not None:
            try:
                checkpoint.restore(trajectory, row.work.checkpoint)
            except ValueError as error:
                # Starting over from the seed gives the same image, and costs only time.
                log.warning("Task %s starts again without its checkpoint: %s", row.task, error)
        self._trajectories[row.task] = trajectory
        return trajectory

    def _step(
        self, batch: list[tuple[ImageRow, Trajectory]], inputs: list[tuple[Tensor, float]]
    ) -> dict[str, ImageResult]:
        family = self._family
        latents = torch.cat([each for each, _ in inputs]).to(family.dtype)
        timesteps = torch.tensor([timestep for _, timestep in inputs], device=family.device)
        conditions = [condition for _, trajectory in batch for condition in trajectory.conditions]
        try:
            predictions = family.denoise(latents, timesteps, conditions)
        except ValueError as error:  # the model refuses the size, which all rows share
            work = batch[0][0].work
            message = f"the model cannot draw {work.width}x{work.height}; try a smaller size: {error}"
            return {row.task: ImageResult(error=message) for row, _ in batch}
        shares = predictions.split([len(trajectory.conditions) for _, trajectory in batch])
        return {row.task: self._advance(row, each, share) for (row, each), share in zip(batch, shares, strict=True)}

    def _advance(self, row: ImageRow, trajectory: Trajectory, predictions: Tensor) -> ImageResult:
        try:
            preview = trajectory.advance(predictions)
        except REQUEST_ERRORS as error:
            return refusal(error)
        result = ImageResult(done=trajectory.done, left=trajectory.calls - trajectory.done, preview=preview)
        if not result.left:
            result.stage_output = trajectory.for_vae(trajectory.latents)
        elif row.save:
            result.checkpoint = checkpoint.save(trajectory)
        return result
