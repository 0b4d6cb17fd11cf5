"""Moves small tensors to and from a GPU without waiting for the work that is queued on it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    """A source for a non-blocking copy. torch reuses pinned memory only once the copies that read it have run."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return pinned(array, device).to(device, non_blocking=True)


def upload_indices(numbers: ArrayLike, device: torch.device) -> Tensor:
    """Int64, also if there are none."""
    return upload(np.array(numbers, np.int64), device)


def take_rows(x: Tensor, wanted: Sequence[int]) -> Tensor:
    """A view if they are its first rows, as in a step that only decodes."""
    if list(wanted) == list(range(len(wanted))):
        return x[: len(wanted)]
    return x[upload_indices(wanted, x.device)]


def download(device: torch.device, *tensors: Tensor) -> Callable[[], list[Any]]:
    """Queues copies to the host. The returned function waits for them, but not for later work, and returns lists."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    arrived = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait() -> list[Any]:
        if arrived is not None:
            arrived.synchronize()
        return [copy.tolist() for copy in copies]

    return wait


def is_idle(device: torch.device) -> bool:
    """Whether this is a GPU that has finished all that was queued on it."""
    return device.type == "cuda" and bool(torch.cuda.current_stream(device).query())


def recover() -> None:
    """After a failed step: waits for what it had queued, since its blocks are about to get new owners.

    Raises if the CUDA error was sticky, after which every CUDA call of this process fails.
    """
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
