"""Puts Baton's layers into an encoder. It has two that decoders seldom do: the layer norm and the GELU."""

from functools import partial
from typing import Any

from torch import nn

from node.kernels.interface import CenteredNorm
from node.linear.packer import Packer
from node.text.encoder.linear import EncoderLinear, Focus
from node.text.layers.linear import Absent, Linear
from node.text.layers.part import WHOLE
from node.text.models.transformers import probes
from node.text.models.transformers.deferred import read_dense
from node.text.models.transformers.swap import Swap


class EncoderSwap(Swap):
    def __init__(self, packer: Packer, focus: Focus) -> None:
        super().__init__(packer, WHOLE)
        self._focus = focus
        self._before_gelu: set[nn.Module] = set()

    def apply_to(self, model: Any) -> None:
        """The model is a trunk, or a classifier that holds one."""
        trunk = model.base_model
        pooler = getattr(trunk, "pooler", None) or nn.Module()
        self._unchanged |= {*model.modules()} - {*trunk.modules()} | {*pooler.modules()}  # the head
        for module in list(model.modules()):
            if type(module) is nn.LayerNorm and len(module.normalized_shape) == 1 and module.elementwise_affine:
                self._layer_norm(module)
            elif names := probes.linear_then_gelu(module):
                self._before_gelu.add(module.get_submodule(names[0]))
                module.set_submodule(names[1], nn.Identity())
        self.apply(model, None)

    def _layer_norm(self, module: Any) -> None:
        place = self._kernels.device, self._kernels.activation_dtype
        bias = None if module.bias is None else read_dense(module.bias).detach().to(*place)
        norm = CenteredNorm(read_dense(module.weight).detach().to(*place), bias, module.eps)
        module.forward = partial(self._kernels.layer_norm, norm=norm)
        self._done.add(module)

    def _install(self, module: Any, layer: Linear | Absent, *fused: nn.Module) -> None:
        assert isinstance(layer, Linear)
        own = EncoderLinear(layer.kernels, layer.matrix, module in self._before_gelu, self._focus)
        super()._install(module, own, *fused)
