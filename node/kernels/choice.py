"""Picks the back end for a device."""

import torch

from node import settings
from node.kernels.interface import Kernels
from node.kernels.twins import TorchKernels


def choose_kernels(wish: settings.Kernels, device: str | torch.device, dtype: torch.dtype) -> Kernels:
    return TorchKernels(torch.device(device), dtype, "asked for" if wish == "torch" else "no native kernels")
