"""The RMS norm. A linear layer can also apply one to its input, which saves a pass."""

from dataclasses import dataclass

from torch import Tensor

from node.kernels.interface import Kernels, Norm
from node.text.layers.linear import as_rows


@dataclass(frozen=True, slots=True)
class RmsNorm:
    kernels: Kernels
    norm: Norm

    def __call__(self, x: Tensor) -> Tensor:
        rows = as_rows(x, x.shape[-1])
        out = rows.new_empty(rows.shape)
        self.kernels.normalize(rows, self.norm, out)
        return out.view(x.shape)
