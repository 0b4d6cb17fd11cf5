"""Runs a UNet's large convolutions as matrix products when their input is small, on a CPU.

torch's convolution rearranges its weight on every call. Deep in a UNet, where a weight is tens of megabytes and the
picture is a few pixels, that takes longer than the arithmetic. A matrix product reads the weight in place.
Prepacking the weight does not help: oneDNN picks the layout by the input's size, and converts between them slowly.
"""

from torch import Tensor, nn
from torch.nn import functional

_LARGE = 2**21  # the fewest elements in a weight for which the matrix product is used
_MAX_PIXELS = 256  # output pixels, over all rows


class DeepConv(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, inputs: Tensor) -> Tensor:
        conv = self.conv
        rows, _, height, width = inputs.shape
        height, width = -(-height // conv.stride[0]), -(-width // conv.stride[1])
        if rows * height * width > _MAX_PIXELS:
            outputs: Tensor = conv(inputs)
            return outputs
        windows = functional.unfold(inputs, 3, padding=1, stride=conv.stride)  # [rows, channels * 9, pixels]
        outputs = functional.linear(windows.transpose(1, 2).flatten(0, 1), conv.weight.flatten(1), conv.bias)
        return outputs.view(rows, height, width, -1).permute(0, 3, 1, 2).contiguous()


def use_deep_convs(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Conv2d and child.weight.numel() >= _LARGE and _is_ordinary(child):
                setattr(parent, name, DeepConv(child))


def _is_ordinary(conv: nn.Conv2d) -> bool:
    geometry = (conv.kernel_size, conv.padding, conv.dilation, conv.groups, conv.padding_mode)
    return geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros")
