"""The input of a pipeline stage other than the first."""

import torch
from torch import Tensor

from node.kernels.interface import Kernels
from node.settings import ModelSettings


class Inbox:
    """Holds what the stage before has sent for a step. Its address is fixed, so that a CUDA graph can read it."""

    def __init__(self, kernels: Kernels, settings: ModelSettings, width: int) -> None:
        tokens = max(settings.max_batch_tokens, settings.max_batch)  # no graph takes more
        self._fixed = torch.zeros(tokens, width, dtype=kernels.activation_dtype, device=kernels.device)
        self._longer = self._fixed

    def rows(self, tokens: int) -> Tensor:
        if tokens <= len(self._fixed):
            return self._fixed[:tokens]
        if tokens > len(self._longer):
            self._longer = self._fixed.new_zeros(tokens, self._fixed.shape[1])
        return self._longer[:tokens]
