"""Decode steps as CUDA graphs: one for each of a few batch sizes, all reading their inputs from one static buffer."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from node.cache.layout import Cache
from node.kernels.batch import Batch
from node.kernels.device import pinned
from node.kernels.gpu.index import PAD_BLOCK, Index, StaticBatch, pack_index
from node.text.models.model import Model

Replay = Callable[[], Tensor]


def batch_sizes(largest: int) -> list[int]:
    """Powers of two and, from 8, the points half-way between them."""
    powers = [2**exponent for exponent in range(largest.bit_length())]
    return sorted({largest, *(size for size in powers + [3 * power for power in powers[2:]] if size < largest)})


class CudaRecorder:
    """Captures CUDA graphs in one memory pool, so a graph's result is valid only until the next replay of any."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, operations: Replay) -> Replay:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            operations()  # compiles and loads kernels, and gives cuBLAS its workspace for this stream
        graph = torch.cuda.CUDAGraph()
        # Thread-local, or a KV copy on the handoff's thread would invalidate the capture.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = operations()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class DecodeGraphs:
    """The static buffer holds: last step's sampled tokens | host tokens | each row's offset in those two | `Index`."""

    def __init__(
        self, model: Model, cache: Cache, context_length: int, largest: int, record: Callable[[Replay], Replay]
    ) -> None:
        self.largest = largest
        self._model, self._cache, self._context_length, self._record = model, cache, context_length, record
        self._sizes = batch_sizes(largest)
        table = -(-context_length // cache.layout.block_size)
        self._buffer = torch.zeros(largest * (9 + table), dtype=torch.int32, device=cache.device)
        self._record_all()

    def forward(self, batch: Batch, picks: Tensor | None) -> Tensor:
        """The final hidden states of rows of one token each. A negative token `~i` stands for `picks[i]`."""
        if self._invalidations != self._model.kernels.invalidations:
            self._record_all()
        rows, largest = len(batch), self.largest
        size = self._sizes[bisect_left(self._sizes, rows)]
        tokens = np.zeros(size, np.int32)
        tokens[:rows] = batch.tokens
        sources = np.where(tokens < 0, ~tokens, np.arange(largest, largest + size, dtype=np.int32))
        packed = np.concatenate([tokens, sources, pack_index(batch, self._cache.sections[0], 1, size - rows)[0]])
        if picks is not None:
            self._buffer[: len(picks)].copy_(picks)
        # The copy is ordered on the stream, so the previous step still reads its own inputs.
        self._buffer[largest : largest + len(packed)].copy_(pinned(packed, self._cache.device), non_blocking=True)
        return self._replays[size]()[:rows]

    @torch.inference_mode()
    def _record_all(self) -> None:
        # Capture the largest first: the model then allocates all its buffers, and smaller graphs reuse the pool.
        self._replays = {size: self._record_one(size) for size in reversed(self._sizes)}
        self._invalidations = self._model.kernels.invalidations

    def _record_one(self, size: int) -> Replay:
        buffer, start = self._buffer, self.largest + size
        sources, index = buffer[start : start + size], Index.over(buffer[start + size :], size, 0, size)
        # Recording runs the step, so make every row padding, which writes nothing to the cache.
        buffer.zero_()
        index.singles[:, 0] = torch.arange(size, device=buffer.device)
        index.blocks.fill_(PAD_BLOCK)

        def step() -> Tensor:
            batch = StaticBatch(buffer.index_select(0, sources), index, self._context_length)
            return self._model.forward(batch, self._cache, range(size))

        return self._record(step)
