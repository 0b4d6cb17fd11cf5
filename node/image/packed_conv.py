"""Keeps a UNet's large convolution weights in the layout that oneDNN computes in, on a CPU.

torch's own convolution rearranges its weight on every call. Deep in a UNet, where the weights are tens of megabytes
and the picture is a few pixels, that takes longer than the arithmetic.
"""

import logging

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

_LARGE = 2**21  # weights; smaller convolutions gained nothing
_TYPICAL_SIDE = 16  # a hint for the layout; every size works


class PackedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.bias = conv.bias
        self._geometry = (list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups)
        shape = [2, conv.in_channels, _TYPICAL_SIDE, _TYPICAL_SIDE]
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *self._geometry, shape)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        outputs: Tensor = torch.ops.mkldnn._convolution_pointwise(
            inputs, self._weight, self.bias, *self._geometry, "none", [], ""
        )
        return outputs.contiguous()  # torch's group norm is less exact with the channels last


@torch.no_grad()
def pack_convolutions(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is not nn.Conv2d or child.weight.numel() < _LARGE or child.padding_mode != "zeros":
                continue
            try:
                packed = PackedConv(child)
                packed(child.weight.new_zeros(1, child.in_channels, *child.kernel_size))
            except (AttributeError, RuntimeError) as error:  # a build without oneDNN, or a dtype that this CPU lacks
                log.info("Convolutions run unpacked, which is slower for small images: %s", error)
                return
            setattr(parent, name, packed)
