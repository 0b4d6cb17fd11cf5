"""CUDA graphs for any model whose kernels can be recorded: decode steps, and short ones with prompts or proposals."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from node.cache.layout import Cache
from node.kernels.batch import Batch
from node.kernels.device import take_rows
from node.kernels.static_batch import Buffers, StaticBatch
from node.settings import ModelSettings, StartupError
from node.text.models.model import Model, served_length

log = logging.getLogger("baton.rank")

# Larger steps last longer than the host takes to launch them.
MOST_DECODES, MOST_TOKENS = 512, 1024
MOST_ROWS = 256  # beside a prompt. The graph launches programs for this many, whether they are there or not.
MOST_DISPATCHED = 8192  # tokens of all replicas together, since in a graph each gets all the others' for its experts
Replay = Callable[[], Tensor]
Record = Callable[[Replay], Replay]


class Size(NamedTuple):
    tokens: int
    rows: int  # the most. They are as many as the tokens in a graph for decode alone.

    @property
    def prefills(self) -> bool:
        return self.tokens > self.rows


class _Graph(NamedTuple):
    batch: StaticBatch
    replay: Replay


class WaitsForDevice(Exception):
    """The model's own code waits for the device, as in reading a tensor, which no graph can hold."""


def with_graphs(model: Model, cache: Cache, settings: ModelSettings) -> Model:
    """All of a rank's workers must call this together, since recording runs the model."""
    if not model.kernels.recordable or settings.enforce_eager:
        return model
    context_length = served_length(model, settings)
    sizes = [Size(rows, rows) for rows in steps_up_to(min(settings.max_batch, MOST_DECODES))]
    lengths = steps_up_to(min(settings.max_batch_tokens, context_length, MOST_TOKENS))
    rows = min(settings.max_batch + 1, MOST_ROWS)  # one more, of padding
    sizes += [Size(tokens, min(tokens - 1, rows)) for tokens in lengths if tokens >= 16]
    sizes = [size for size in sizes if size.tokens * model.part.sharding.dp_attention <= MOST_DISPATCHED]
    try:
        return GraphedModel(model, cache, context_length, sizes, CudaRecorder())
    except WaitsForDevice:
        model.graphs = "no CUDA graphs (its code waits for the GPU)"
        return model
    except torch.OutOfMemoryError:
        raise StartupError(
            "The CUDA graphs do not fit beside the cache. Lower --gpu-memory-utilization, or pass --enforce-eager."
        ) from None
    except RuntimeError as error:
        log.exception("recording a CUDA graph failed")
        raise StartupError(f"Can't record CUDA graphs: {error}. --enforce-eager runs without them.") from None


def steps_up_to(largest: int) -> list[int]:
    """Padding is free while a step is bound by reading the weights, so the sizes are closer where it no longer is."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, *(quarters * step for step in (16, 32, 64, 128) for quarters in range(4, 8))]
    return [size for size in sizes if size < largest] + [largest]


class CudaRecorder:
    """Captures CUDA graphs in one memory pool, so a graph's result is valid only until the next replay of any."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, operations: Replay) -> Replay:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            operations()  # compiles and loads kernels, connects NCCL, and gives cuBLAS its workspace for this stream
            _run_without_waiting(operations)
        graph = torch.cuda.CUDAGraph()
        # Thread-local, or a KV copy on the handoff's thread would invalidate the capture.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = operations()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def _run_without_waiting(operations: Replay) -> None:
    """Finds out what would break a capture, which could leave the device unusable."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        operations()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise WaitsForDevice from error
    finally:
        torch.cuda.set_sync_debug_mode("default")


class GraphedModel:
    """Looks like its model. It pads a step to the next size that has a graph, and replays that."""

    graphs = "CUDA graphs"

    @torch.inference_mode()
    def __init__(self, model: Model, cache: Cache, context_length: int, sizes: list[Size], record: Record) -> None:
        self._model, self._cache, self._sizes = model, cache, sorted(sizes)
        self._graphs: dict[Size, _Graph] = {}
        buffers = {prefills: Buffers() for prefills in (False, True)}
        for size in reversed(self._sizes):  # the largest allocates the memory, which the others reuse
            static = StaticBatch(*size, cache, context_length, buffers[size.prefills])
            self._graphs[size] = _Graph(static, record(partial(model.forward, static, cache, range(size.tokens))))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def size_for(self, batch: Batch) -> Size | None:
        tokens, prefills = batch.busiest or (len(batch), batch.prefills)
        return next((size for size in self._sizes if size.tokens >= tokens and size.prefills == prefills), None)

    @torch.inference_mode()
    def forward(self, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
        size = self.size_for(batch)
        if size is None or batch.pictures or cache is not self._cache or not self._graphs[size].batch.load(batch):
            return self._model.forward(batch, cache, wanted)
        return take_rows(self._graphs[size].replay(), wanted)
