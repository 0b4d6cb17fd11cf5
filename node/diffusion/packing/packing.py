"""Decides which of a rank's models get Baton's layers, and keeps account of them."""

from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from adapter.roles import Role, Stage
from node.diffusion.packing.denoiser_files import format_of, read_denoiser
from node.diffusion.packing.layers import ActiveLora, AdaptedForward, PackedLinear, Product
from node.diffusion.packing.outline import adaptable_components, adaptable_layers, block_linears, outline
from node.kernels.choice import choose_kernels
from node.kernels.interface import Matrix
from node.kernels.lora import LoraShape, LoraStack
from node.linear.lora.paging import paging_group
from node.linear.lora.targets import Module, Target
from node.linear.packer import Packer
from node.settings import ModelSettings, StartupError
from node.weights.pipeline_folder import PipelineFolder
from node.weights.quantized import Weight


class Packing:
    """It changes nothing in a pipeline that has neither quantized weights nor room for adapters."""

    def __init__(
        self, folder: PipelineFolder, settings: ModelSettings, role: Role, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.folder, self.device = folder, device
        self.active = ActiveLora()
        self.paging_group = paging_group() if settings.lora and dist.is_initialized() else None  # if it is sharded
        self._settings, self._role, self._dtype = settings, role, dtype
        self._quantized = [name for name in folder.denoisers if format_of(folder, name) or settings.quantization]
        self._packed = False
        if (settings.quantization or settings.lora) and not folder.denoisers:
            raise StartupError(f"{folder.path} has no unet or transformer for --quantization or --lora to apply to.")

    @cached_property
    def _packer(self) -> Packer:
        kernels = choose_kernels(self._settings.kernels, self.device, self._dtype)
        return Packer(kernels, self._settings.quantization, self._settings.lora)

    @property
    def lora_targets(self) -> list[Target]:
        """Their paths begin with the component's name."""
        return self._packer.lora_targets

    @property
    def summary(self) -> str:
        """What follows the dtype in the rank's start-up line."""
        if not self._packed:
            return ""
        methods = " + ".join(sorted(method.value for method in self._packer.methods))
        lora = self._settings.lora
        slots = f", {lora.slots} LoRA slots of rank {lora.max_rank}" if lora else ""
        return f" with {methods} weights" * bool(methods) + f", {self._packer.kernels} kernels{slots}"

    def read_denoisers(self) -> dict[str, Any]:
        """Those that are quantized, or are to be, for the pipeline to take in place of reading them itself."""

        def pack(name: str, path: str, weight: Weight, bias: Tensor | None) -> nn.Module:
            return self._layer(f"{name}.{path}", self._packer.layer(weight, bias))

        names = filter(self._runs, self._quantized)
        return {name: read_denoiser(self.folder, name, self._dtype, partial(pack, name)) for name in names}

    def make_adaptable(self, pipeline: Any) -> None:
        """Gives the loaded pipeline's layers their slots. Call it last, since it wraps each as it then stands."""
        if (lora := self._settings.lora) is None:
            return
        for name in filter(self._runs, adaptable_components(self.folder)):
            model, defined = getattr(pipeline, name), outline(self.folder, name)
            packed = set(block_linears(defined))
            for path, like in adaptable_layers(defined).items():
                layer = model.get_submodule(path)
                if path not in packed:
                    module = Module(f"{name}.{path}", *like.weight.flatten(1).shape)
                    shape = LoraShape(lora.slots, lora.max_rank, module.inputs, (module.outputs,), gated=False)
                    stack = LoraStack.plain(shape, self.device, self._dtype)
                    layer.forward = AdaptedForward(layer.forward, like, stack, self.active)
                    self.lora_targets.append(Target(module, stack, 0))
                elif not isinstance(layer, PackedLinear):
                    matrix = self._packer.unchanged(layer.weight, layer.bias)
                    model.set_submodule(path, self._layer(f"{name}.{path}", matrix))

    def _runs(self, name: str) -> bool:
        return self._role.runs(Stage.DENOISE if name in self.folder.denoisers else Stage.ENCODE)

    def _layer(self, path: str, matrix: Matrix) -> PackedLinear:
        self._packed = True
        matrix = self._packer.adaptable(matrix, Module(path, matrix.outputs, matrix.inputs))
        return PackedLinear(Product(self._packer.kernels, matrix, self.active), self._dtype).to(self.device)
