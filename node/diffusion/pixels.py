"""Pictures as bytes and as tensors, rounded as diffusers' image processor rounds them."""

import torch
from torch import Tensor

from adapter.results import Picture


def _planes(data: bytes, width: int, height: int) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(1, height, width, -1).permute(0, 3, 1, 2)


def read_picture(rgb: bytes, width: int, height: int) -> Tensor:
    """[1, 3, height, width], from -1 to 1."""
    return _planes(rgb, width, height) / 255 * 2 - 1


def read_mask(grey: bytes, width: int, height: int) -> Tensor:
    """[1, 1, height, width], true where to repaint."""
    return _planes(grey, width, height) >= 128


def write_picture(pixels: Tensor, flagged: bool) -> Picture:
    """From [3, height, width]."""
    _, height, width = pixels.shape
    if flagged:
        return Picture(width, height, bytes(width * height * 3), flagged=True)
    rgb = ((pixels * 0.5 + 0.5).clamp(0, 1).float() * 255).round().to(torch.uint8)
    return Picture(width, height, rgb.permute(1, 2, 0).contiguous().cpu().numpy().tobytes())
