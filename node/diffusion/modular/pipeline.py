"""A modular pipeline, of which a rank holds the stages of its role. Its requests take turns, and are not batched."""

from functools import partial

import torch

from adapter.roles import Role, Stage
from adapter.wire import MAX_FRAME
from node.diffusion.loading import load_components, loading
from node.diffusion.modular import vae
from node.diffusion.modular.call import Call
from node.diffusion.modular.card import describe
from node.diffusion.modular.definition import Definition
from node.diffusion.modular.denoise import Denoising
from node.diffusion.modular.pausing import Pausable
from node.diffusion.packing.packing import Packing
from node.diffusion.stages.denoise import REQUEST_ERRORS, refusal
from node.diffusion.step import ImageResult, ImageRow
from node.weights.pipeline_folder import PipelineFolder

_MAX_STAGE_OUTPUT = MAX_FRAME - 2**20


class ModularStages:
    def __init__(
        self, folder: PipelineFolder, role: Role, device: torch.device, dtype: torch.dtype, packing: Packing
    ) -> None:
        with loading(folder):
            self._definition = definition = Definition(folder, device)
        self._device = device
        dtypes = {"default": dtype} | ({"vae": torch.float32} if definition.is_wan else {})  # as Wan's authors run it
        components = load_components(folder, definition.components_of(role), device, dtypes, packing)
        definition.pipeline.register_components(**components)
        self.name = f"{folder.class_name}, in modular blocks"
        self.card = describe(definition)
        self._running: dict[str, Pausable] = {}

    def warm_up(self) -> int:
        """A stage's blocks can't run without what the stage before it makes, so nothing is warmed up."""
        return 0

    def run(self, stage: Stage, rows: list[ImageRow]) -> list[ImageResult]:
        return [self._advance(stage, row) for row in rows]

    @torch.inference_mode()  # diffusers' blocks restore the mode that they began in as they unwind
    def release(self, task: str) -> None:
        if running := self._running.pop(task, None):
            running.close()

    def _advance(self, stage: Stage, row: ImageRow) -> ImageResult:
        running = self._running.setdefault(row.task, Pausable(partial(self._run_stage, stage)))
        try:
            result = running.advance(row)
        except REQUEST_ERRORS as error:
            return refusal(error, "pipeline")
        finally:
            if running.ended:
                del self._running[row.task]
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # or the step's time would count towards another request's
        if len(result.stage_output or b"") > _MAX_STAGE_OUTPUT:
            return ImageResult(error=f"its {stage} stage makes over {_MAX_STAGE_OUTPUT} bytes; ask for fewer pixels")
        return result

    def _run_stage(self, stage: Stage, row: ImageRow) -> ImageResult:
        call = Call(self._definition, stage, row)
        if stage is Stage.DENOISE:
            return Denoising(call, row).run()
        if stage is Stage.ENCODE:
            call.run(call.blocks)
            return ImageResult(stage_output=call.stage_output())
        return vae.decode(call) if stage is Stage.VAE else vae.encode(call)
