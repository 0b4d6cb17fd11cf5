"""The batch on which a CUDA graph is recorded."""

from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor

from node.cache.layout import Cache
from node.cache.tables import State
from node.kernels.batch import Batch, DeviceTokens, Ints, Span, token_ids
from node.kernels.device import pinned

_Input = tuple[Callable[..., Ints], tuple[Hashable, ...]]  # a packing function and its arguments
Buffers = dict[_Input, Tensor]


class StaticBatch(Batch):
    """Its tokens, and all that kernels get from `on_device`, stay at fixed addresses.

    It starts as nothing but padding, whose rows use the cache's spare page. `load` then puts a real batch there.
    """

    def __init__(self, tokens: int, rows: int, cache: Cache, context_length: int, buffers: Buffers) -> None:
        """Graphs never run at once, so they may share `buffers`. Record the largest first, since it allocates them."""
        self._cache = cache
        super().__init__(*self._padded([], [1] * (rows - 1) + [tokens - rows + 1]))
        self.longest = context_length
        self._ids = torch.zeros(tokens, dtype=torch.int64, device=cache.device)
        self.tokens = DeviceTokens(self._ids)
        self._buffers, self._inputs = buffers, Buffers()

    def on_device(self, device: torch.device, pack: Callable[..., Ints], *arguments: Hashable, room: int = 0) -> Tensor:
        if (key := (pack, arguments)) not in self._inputs:
            packed = pack(self, *arguments)
            size = max(packed.size, room)
            if key not in self._buffers:
                self._buffers[key] = torch.empty(size, dtype=torch.int32, device=device)
            self._inputs[key] = self._buffers[key].narrow(0, 0, size)
            _fill(self._inputs[key], packed)
        return self._inputs[key]

    def load(self, batch: Batch) -> bool:
        """False if it has no room. The copies are queued, so a step that is still running keeps its own inputs."""
        padded = batch
        if missing := len(self) - len(batch):
            padded = Batch(*self._padded(batch.spans, [missing] if self.prefills else [1] * missing))
            padded.loras, padded.shifts = batch.loras, batch.shifts
        if len(padded.spans) > len(self.spans):
            return False
        inputs = [(buffer, pack(padded, *arguments)) for (pack, arguments), buffer in self._inputs.items()]
        if any(packed.size > len(buffer) for buffer, packed in inputs):
            return False
        self._ids[: len(batch)].copy_(token_ids(batch.tokens, self._ids.device))
        if missing:
            self._ids[len(batch) :].zero_()  # all the same token, so that padding reads few experts
        for buffer, packed in inputs:
            _fill(buffer, packed)
        return True

    def _padded(self, spans: list[Span], lengths: Iterable[int]) -> tuple[list[tuple[object, ...]], list[list[State]]]:
        """The arguments for a batch of these spans, with rows of padding after them."""
        layout, spare = self._cache.layout, [self._cache.spare]
        rows: list[tuple[object, ...]] = [([0] * span.length, span.start, *span.tables) for span in spans]
        states = [list(span.states) for span in spans]
        for length in lengths:
            rows.append(([0] * length, 0, *[spare * -(-length // layout.block_size)] * len(layout.sections)))
            states.append([State(length, spare * layout.state_pages)] if layout.states else [])
        return rows, states


def _fill(buffer: Tensor, packed: Ints) -> None:
    buffer[: packed.size].copy_(pinned(packed.ravel(), buffer.device), non_blocking=True)
    if packed.size < len(buffer):
        buffer[packed.size :].zero_()
