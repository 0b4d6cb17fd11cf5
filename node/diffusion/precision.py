"""Which dtype an image model runs in."""

from pathlib import Path

import torch

from node.settings import Dtype


def _cpu_multiplies_bfloat16() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    return bool(flags & {"avx512_bf16", "amx_bf16"})


def choose_dtype(wanted: Dtype, device: torch.device, half: torch.dtype) -> torch.dtype:
    """`half` is the 16-bit type in which the model is known not to overflow."""
    if wanted != "auto":
        dtype: torch.dtype = getattr(torch, wanted)
        return dtype
    if device.type == "cpu":
        # Convolutions are bound by arithmetic, and emulated bfloat16 is slower than float32.
        return torch.bfloat16 if _cpu_multiplies_bfloat16() else torch.float32
    if device.type == "cuda" and half is torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
        return torch.float32
    return half
