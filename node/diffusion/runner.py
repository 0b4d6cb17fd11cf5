"""Runs the image scheduler's steps on a diffusers checkpoint."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from adapter.roles import Role, Stage
from node.diffusion.arguments import find_error
from node.diffusion.compiling import backend_for, compile_blocks
from node.diffusion.families import family_of, is_staged
from node.diffusion.loading import load_stages, load_whole
from node.diffusion.modular.definition import modular_class
from node.diffusion.packing.packing import Packing
from node.diffusion.precision import choose_dtype
from node.diffusion.staged import StagedPipeline
from node.diffusion.step import ImageResult, ImageStep
from node.diffusion.whole import WholePipeline, check_class, runs_whole
from node.settings import ModelSettings, StartupError, WorkerSpec
from node.weights.pipeline_folder import PipelineFolder

if TYPE_CHECKING:
    from node.diffusion.modular.pipeline import ModularStages


class ImageRunner:
    max_in_flight = 1  # each step needs the latents of the one before it

    def __init__(self, folder: Path, settings: ModelSettings, spec: WorkerSpec) -> None:
        source = PipelineFolder(folder)
        source.check(settings.trust_remote_code)
        device, family = torch.device(spec.device), family_of(source.class_name) if is_staged(source) else None
        is_whole = family is None and _is_whole(source, spec.role)
        dtype = choose_dtype(settings.dtype, device, family.half if family else torch.bfloat16)
        self.packing = Packing(source, settings, spec.role, device, dtype)
        self.pipeline: StagedPipeline | ModularStages | WholePipeline
        if family:
            stages = load_stages(source, family, spec.role, device, dtype, self.packing)
            self.pipeline = StagedPipeline(stages, spec, settings.max_batch)
        elif is_whole:
            self.pipeline = WholePipeline(load_whole(source, device, dtype, settings.trust_remote_code, self.packing))
        else:
            from node.diffusion.modular import pipeline as modular  # slow to import, and few ranks need it

            self.pipeline = modular.ModularStages(source, spec.role, device, dtype, self.packing)
        self.card = self.pipeline.card
        self.dtype_name = str(dtype).removeprefix("torch.")
        self.summary = f"{self.pipeline.name}, {self.dtype_name}{self.packing.summary}"
        self.batch_tokens = 1  # the most latent tokens worth one denoising step; `warm_up` measures it
        self._role = spec.role
        self._backend = backend_for(device, settings) if spec.role.runs(Stage.DENOISE) else None

    @torch.inference_mode()
    def compile(self) -> None:
        """Comes before `warm_up`. Every worker of a sharded rank must call it, since they may exchange tokens."""
        if self._backend and isinstance(self.pipeline, StagedPipeline | WholePipeline):
            self.summary += f", {compile_blocks(self.pipeline.denoiser, self.pipeline.exercise, self._backend)}"

    @torch.inference_mode()
    def warm_up(self) -> None:
        self.batch_tokens = max(1, self.pipeline.warm_up())

    def launch(self, step: ImageStep) -> Callable[[], list[ImageResult]]:
        return partial(self.run, step)

    def overlaps(self, step: ImageStep) -> bool:
        return False

    @torch.inference_mode()
    def run(self, step: ImageStep) -> list[ImageResult]:
        if not self._role.runs(step.stage):
            raise ValueError(f"a rank with the role {self._role} has no weights for the {step.stage} stage")
        self.packing.active.slot = step.lora
        errors = [find_error(row.work, self.card) for row in step.rows]
        rows = [row for row, error in zip(step.rows, errors, strict=True) if error is None]
        results = iter(self.pipeline.run(step.stage, rows))
        return [next(results) if error is None else ImageResult(error=error) for error in errors]

    def release(self, task: str) -> None:
        self.pipeline.release(task)


def _is_whole(source: PipelineFolder, role: Role) -> bool:
    """For a pipeline with no family: whether it runs as one call, or in modular blocks. Raises if it can do neither."""
    if role is Role.MIXED and runs_whole(source):  # even if it has blocks, so that its card stays as it was released
        return True
    if modular_class(source):
        return False
    check_class(source)
    raise StartupError(
        f"This {source.class_name} is not split into stages, so it has no {role} role. Serve it with --ranks mixed=1."
    )
