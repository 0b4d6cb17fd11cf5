"""Picks the back end for a device."""

import importlib.util

import torch

from node import settings
from node.kernels.cpu.backend import NativeKernels
from node.kernels.cpu.library import Level, Library, Unavailable
from node.kernels.interface import Kernels
from node.kernels.reference.backend import ReferenceKernels


def choose_kernels(choice: settings.Kernels, device: str | torch.device, dtype: torch.dtype) -> Kernels:
    """`auto` takes the fastest that works here. Any other choice is used, or raises StartupError."""
    device = torch.device(device)
    if choice == "torch":
        return ReferenceKernels(device, dtype, "asked for")
    try:
        if device.type == "cuda" and choice == "auto":
            return _triton(device, dtype)
        if device.type != "cpu":
            raise Unavailable(f"the native kernels are for CPUs, not {device.type}")
        library = Library()
        return NativeKernels(library, _level(choice, library.level, dtype), dtype)
    except Unavailable as why:
        if choice != "auto":
            raise settings.StartupError(f"Can't use the {choice} kernels: {why}. Set kernels to auto.") from None
        return ReferenceKernels(device, dtype, str(why))


def _triton(device: torch.device, dtype: torch.dtype) -> Kernels:
    if importlib.util.find_spec("triton") is None:
        raise Unavailable("Triton is not installed; install Baton's triton extra")
    try:
        from node.kernels.gpu.backend import TritonKernels

        return TritonKernels.tried_on(device, dtype)
    except Exception as error:  # an old GPU, a missing compiler and a mismatched driver each raise something else
        raise Unavailable(f"Triton does not work here: {error}"[:300]) from error


def _level(choice: settings.Kernels, best: Level, dtype: torch.dtype) -> Level:
    least = Level.AVX512 if choice == "avx512" else Level.AVX2
    if best < least:
        raise Unavailable(f"this CPU lacks {least.name}")
    if choice == "avx2":
        return Level.AVX2
    # The dot product instruction rounds activations to bfloat16, which only a bfloat16 model allows.
    return best if dtype == torch.bfloat16 else min(best, Level.AVX512)
