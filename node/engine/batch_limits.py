"""A rank's batch limits, where no flag sets them."""

from collections.abc import Sequence

from msgspec import structs

from node.engine.weight_memory import copies_held, loaded_bytes
from node.settings import ModelSettings, RankSettings, WorkerSpec
from node.weights.checkpoint import Checkpoint

# (GiB that a worker has left beside its weights, requests, tokens in a step). A larger step needs more memory for its
# activations and logits, and more requests are of use only with a cache that holds them.
_GPU_LIMITS = ((32, 1024, 8192), (12, 512, 4096), (4, 256, 2048))


def gpu_limits(room: float) -> tuple[int, int] | None:
    """Requests and tokens, for a worker with this many bytes beside its weights. None if that is very little."""
    return next((row[1:] for row in _GPU_LIMITS if room >= row[0] * 2**30), None)


def with_batch_limits(settings: RankSettings, checkpoint: Checkpoint, workers: Sequence[WorkerSpec]) -> ModelSettings:
    """The settings for all of a rank's workers, which must agree, so the one with the least memory decides."""
    requests, tokens = settings.model.max_batch, settings.model.max_batch_tokens
    # An image rank measures its own batch size, and further slots would only hold work that another rank could start.
    if workers[0].device != "cpu" and not checkpoint.is_diffusion:
        weights = loaded_bytes(checkpoint, settings.model, on_gpu=True) * copies_held(checkpoint, settings.sharding)
        room = min(worker.memory for worker in workers) - weights / len(workers)
        requests, tokens = gpu_limits(room) or (requests, tokens)
    return structs.replace(
        settings.model, max_batch=settings.max_batch or requests, max_batch_tokens=settings.max_batch_tokens or tokens
    )
