"""The RMS norm. A linear layer can also apply one to its input, which saves a pass."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from node.kernels.interface import Kernels, Norm


@dataclass(frozen=True, slots=True)
class RmsNorm:
    kernels: Kernels
    norm: Norm

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.normalized(x, self.norm)


@dataclass(frozen=True, slots=True)
class GatedRmsNorm:
    """What follows the recurrence in a gated delta rule's layer."""

    kernels: Kernels
    norm: Norm

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.kernels.normalized(x, self.norm).mul_(functional.silu(gate))
