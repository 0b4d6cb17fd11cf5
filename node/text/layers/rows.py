"""Lays tensors of any types side by side as rows of bytes, so that one collective moves them all."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def join_bytes(tensors: Sequence[Tensor]) -> Tensor:
    """Each is [rows, width], with contiguous rows."""
    return torch.cat([x.view(torch.uint8) for x in tensors], dim=1)


def split_bytes(rows: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undoes `join_bytes(like)`, along the last axis."""
    pieces = rows.split_with_sizes([x.shape[1] * x.itemsize for x in like], dim=-1)
    copies = (piece.clone(memory_format=torch.contiguous_format) for piece in pieces)  # which aligns them
    return [copy.view(x.dtype) for copy, x in zip(copies, like, strict=True)]


def pad_rows(x: Tensor, rows: int, value: int = 0) -> Tensor:
    return x if len(x) == rows else functional.pad(x, (0, 0, 0, rows - len(x)), value=value)
