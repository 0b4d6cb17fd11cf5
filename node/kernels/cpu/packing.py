"""Lays weights out as the native kernels read them, in memory that huge pages can back."""

import contextlib
import mmap

import torch
from torch import Tensor
from torch.nn import functional

from node.cache.kv_cache import TILE
from node.kernels.interface import Matrix

_PLANE_GAP = 1088  # as in csrc/ops.h
_HUGE_PAGE = 2 << 20
_REGION = 256 << 20  # address space only: a page is committed when it is first written


class Arena:
    """Hands out memory back to back, so that prefetching runs on from one matrix into the next.

    A region is unmapped when the last tensor in it dies.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, nbytes: int) -> Tensor:
        if nbytes > len(self._free):
            region = mmap.mmap(-1, max(nbytes, _REGION) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # not every system has transparent huge pages
                region.madvise(mmap.MADV_HUGEPAGE)
            memory = torch.frombuffer(region, dtype=torch.uint8)
            self._free = memory[-memory.data_ptr() % _HUGE_PAGE :]
        taken, self._free = self._free[:nbytes], self._free[nbytes:]
        return taken


def pack_matrix(weight: Tensor, bias: Tensor | None, gated: bool, arena: Arena, *, one_stream: bool = False) -> Matrix:
    """See `Matrix` in csrc/ops.h for the layout."""
    rows, inputs = weight.shape[-2:]
    stack = weight.reshape(-1, rows, inputs)
    data = torch.empty(0)
    for number, matrix in enumerate(stack):
        panels = _panels(_padded(matrix, 1, TILE), gated)
        if not number:
            data = arena.take(len(stack) * (panels.nbytes + (0 if one_stream else 4 * _PLANE_GAP))).view(len(stack), -1)
        # A pair of bfloat16 moves as one word.
        words = panels.view(torch.int32) if weight.dtype == torch.bfloat16 else panels
        steps = words.unflatten(3, (panels.shape[3] // 4, 2, -1))  # [group, panel, output, step, even or odd, pair]
        ordered = steps.permute(0, 3, 1, 4, 5, 2) if one_stream else steps.permute(1, 4, 0, 3, 5, 2)
        room = data[number] if one_stream else data[number].view(2, 2, -1)[..., :-_PLANE_GAP]
        room.view(words.dtype).view(ordered.shape).copy_(ordered)
    if bias is not None:
        bias = torch.stack([_panels(each, gated) for each in bias.float().reshape(-1, rows, 1)])
    return Matrix(data.view(weight.dtype), bias, inputs, rows // 2 if gated else rows, gated, len(stack))


def _panels(weight: Tensor, gated: bool) -> Tensor:
    """[outputs, inputs] as [group, panel, output, inputs]."""
    inputs = weight.shape[1]
    if gated:
        return _padded(weight.view(2, -1, inputs), 1, TILE).view(2, -1, TILE, inputs).transpose(0, 1)
    return _padded(weight, 0, 2 * TILE).view(-1, 2, TILE, inputs)


def _padded(x: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -x.shape[dim] % multiple
    return functional.pad(x, [0, 0] * (x.dim() - 1 - dim) + [0, missing]) if missing else x.contiguous()
