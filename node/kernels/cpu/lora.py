"""Lays LoRA adapters out as the native kernels read them. See `Lora` in csrc/ops.h."""

import ctypes
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from node.cache.kv_cache import TILE
from node.kernels.cpu.library import FORMATS, LoraRowsView, LoraView
from node.kernels.cpu.packing import Arena
from node.kernels.lora import LoraRows, LoraShape, LoraStack, pack_bands, token_slots
from node.weights.lora.weights import Update

_BAND = 8  # as in csrc/ops.h


class PanelStack(LoraStack):
    def __init__(self, shape: LoraShape, dtype: torch.dtype, arena: Arena, rows: LoraRowsView) -> None:
        max_rank, layers = TILE * math.ceil(shape.max_rank / TILE), len(shape.widths)
        # A layer's panels line up with the matrix's. If two layers meet inside a panel, each has it, with zeros.
        self._starts = [0] * layers if shape.gated else shape.starts[:-1]
        panels, total = [], 0
        for start, width in zip(self._starts, shape.widths, strict=True):
            panels.append((start // TILE, count := math.ceil((start % TILE + width) / TILE), total))
            total += count
        self._panels = torch.tensor(panels, dtype=torch.int32)
        sizes = (layers, max_rank * (shape.inputs + -shape.inputs % TILE)), (total, max_rank * TILE)
        a, b = (arena.take(shape.slots * math.prod(size) * dtype.itemsize) for size in sizes)
        super().__init__(shape, a.view(dtype).view(-1, *sizes[0]), b.view(dtype).view(-1, *sizes[1]))
        pointers = (x.data_ptr() for x in (self.a, self.b, self.ranks, self.scales, self._panels))
        self.view = LoraView(ctypes.addressof(rows), *pointers, FORMATS[dtype], layers, max_rank, total)

    def _store(self, slot: int, layer: int, update: Update) -> None:
        offset = int(self._panels[layer, 2])
        _write_panels(update.a, 0, TILE, self.a[slot, layer])
        _write_panels(update.b, self._starts[layer] % TILE, 2, self.b[slot, offset:].flatten())


def _write_panels(weight: Tensor, skipped: int, multiple: int, room: Tensor) -> None:
    """Of a weight [outputs, inputs], whose first output is this far into its panel. Inputs are padded to `multiple`."""
    outputs, inputs = weight.shape
    padded = functional.pad(weight, (0, -inputs % multiple, skipped, -(skipped + outputs) % TILE))
    pairs = padded.view(len(padded) // TILE, TILE, -1, 2)
    ordered = pairs.transpose(1, 2) if room.dtype == torch.bfloat16 else pairs.permute(0, 2, 3, 1)
    room[: padded.numel()].view(ordered.shape).copy_(ordered)


class CurrentRows:
    """The tokens' adapters as the C sees them. `view` keeps its address, so recorded operations follow each batch."""

    def __init__(self) -> None:
        self.view = LoraRowsView()
        self._slot_count = 0
        self._low_width = 0  # the most floats that any stack's A gives for a token
        self._low = np.empty(0, np.float32)

    def make_room_for(self, stack: PanelStack) -> None:
        """All of a model's stacks have the same slots."""
        self._slot_count = stack.shape.slots
        self._low_width = max(self._low_width, stack.view.layers * stack.view.max_rank)

    def set(self, rows: LoraRows) -> None:
        self.view.band_count = 0
        if not rows.adapted:
            return
        self._slots = rows.batch.derived(token_slots, rows.tokens)
        self._bands = rows.batch.derived(pack_bands, rows.tokens, _BAND)
        if not all(slot is None or 0 <= slot < self._slot_count for slot in rows.batch.loras):
            raise IndexError(f"A batch has adapters in the slots {rows.batch.loras}, but there are {self._slot_count}.")
        if len(self._low) < rows.length * self._low_width:
            self._low = np.empty(rows.length * self._low_width, np.float32)
        self.view.slots, self.view.bands, self.view.low = (x.ctypes.data for x in (self._slots, self._bands, self._low))
        self.view.band_count = len(self._bands)
