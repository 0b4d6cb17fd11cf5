"""Hands a model's weights to its back end, one at a time, quantized if the user asked for that."""

from dataclasses import replace

from torch import Tensor

from node.kernels.interface import Kernels, Matrix
from node.kernels.lora import LoraShape
from node.linear.lora.targets import Module, Target
from node.process.machine import return_freed_memory
from node.settings import LoraSettings, Quantization
from node.weights.quantized import Method, Weight
from node.weights.rounding import quantize


class Packer:
    def __init__(
        self, kernels: Kernels, quantization: Quantization | None = None, lora: LoraSettings | None = None
    ) -> None:
        self.kernels = kernels
        self.nbytes = 0
        self.methods: set[Method] = set()
        self.lora_targets: list[Target] = []
        self._lora = lora
        self._method = Method(quantization) if quantization else None

    def layer(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return self._pack(weight, bias, gated, self._method)

    def rounded(self, weight: Weight) -> Weight:
        """What `layer` would pack. It comes before workers split the inputs, so that `--tp` changes no code."""
        return _rounded(weight, self._method)

    def vocabulary(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """An embedding or an output head, whose errors no later layer averages out. It never gets under 8 bits."""
        return self._pack(weight, bias, False, self._method and Method.INT8)

    def unchanged(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """A small matrix that much depends on, such as a router's."""
        return self._pack(weight, bias, False, None)

    def adaptable(self, matrix: Matrix, *modules: Module) -> Matrix:
        """With room for adapters, if the user asked for any. `modules` are the layers that the matrix fuses."""
        if self._lora is None:
            return matrix
        widths = tuple(module.outputs if module.rows is None else len(module.rows) for module in modules)
        shape = LoraShape(self._lora.slots, self._lora.max_rank, matrix.inputs, widths, matrix.gated)
        stack = self.kernels.lora_stack(shape)
        self.nbytes += stack.nbytes
        self.lora_targets += [Target(module, stack, layer) for layer, module in enumerate(modules)]
        return replace(matrix, lora=stack)

    def _pack(self, weight: Weight, bias: Tensor | None, gated: bool, method: Method | None) -> Matrix:
        if len(weight.shape) > 2:  # a stack is put together from pieces, whose memory would count beside its own
            return_freed_memory()
        matrix = self.kernels.pack(_rounded(weight, method), None if bias is None else bias.detach(), gated=gated)
        self.nbytes += matrix.nbytes
        self.methods |= {matrix.scheme.method} if matrix.scheme else set()
        return matrix


def _rounded(weight: Weight, method: Method | None) -> Weight:
    if isinstance(weight, Tensor):
        return quantize(weight.detach(), method) if method else weight.detach()
    return weight
