"""Writes adapters into the model's slots, on a thread of each worker, while steps go on with the other slots.

Only a rank's lead reads an adapter's files. It sends the followers the weights, and each worker keeps its own part.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor

from adapter.wire import Decoder, encode
from node.linear.lora.targets import Target
from node.weights.lora.weights import Update

_NEVER = timedelta(days=36_500)  # an idle follower waits in a collective

Shapes = dict[str, tuple[int, int]]  # the outputs and inputs of each layer that adapters may target, by its path


class _Entry(NamedTuple):
    path: str
    outputs: int
    rank: int
    inputs: int
    scale: float


class _Order(Struct):
    """The tensors follow it, in float32."""

    slot: int
    entries: list[_Entry]


class Pager:
    """Call its methods from one thread at a time. In a sharded rank, every worker must make one."""

    def __init__(self, targets: Sequence[Target], device: torch.device, group: "dist.ProcessGroup | None") -> None:
        """`group` has all the workers of a sharded rank, and nothing else uses it."""
        self._targets, self._device, self._group = targets, device, group
        self._worker, self._workers = (group.rank(), group.size()) if group else (0, 1)
        own = {each.module.path: each.module[1:3] for each in self._targets if each.stack.by_token}
        decode = Decoder[Shapes](Shapes)
        self.shapes = {path: shape for told in self._gather(encode(own)) for path, shape in decode(told).items()}

    def page_in(self, slot: int, updates: Mapping[str, Update]) -> str | None:
        """On the lead. Gives what went wrong on any worker."""
        if self._workers > 1:
            entries = [_Entry(path, len(b), len(a), a.shape[1], scale) for path, (a, b, scale) in updates.items()]
            self._share(encode(_Order(slot, entries)), 0)
            for update in updates.values():
                for tensor in (update.a, update.b):
                    dist.broadcast(tensor.to(torch.float32, copy=True), 0, self._group)
        return self._write_on_all(slot, updates)

    def follow(self) -> None:
        decode = Decoder[_Order](_Order)
        with suppress(RuntimeError):  # the lead has gone, and the engine is about to end this process
            while True:
                order = decode(self._share(b"", 0))
                updates = {
                    path: Update(self._receive(rank, inputs), self._receive(outputs, rank), scale)
                    for path, outputs, rank, inputs, scale in order.entries
                }
                self._write_on_all(order.slot, updates)
                del updates

    def _write_on_all(self, slot: int, updates: Mapping[str, Update]) -> str | None:
        problem = ""
        try:
            self._write(slot, updates)
        except Exception as error:  # such as a lack of memory; the other workers must hear of it
            problem = f"{type(error).__name__}: {error}"[:300]
        return max(self._gather(problem.encode())).decode() or None

    @torch.inference_mode()
    def _write(self, slot: int, updates: Mapping[str, Update]) -> None:
        stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None  # beside the steps' stream
        with torch.cuda.stream(stream) if stream else nullcontext():
            for target in self._targets:
                target.write(slot, updates.get(target.module.path))
        if stream:
            stream.synchronize()

    def _receive(self, *shape: int) -> Tensor:
        dist.broadcast(tensor := torch.empty(shape, dtype=torch.float32), 0, self._group)
        return tensor

    def _gather(self, data: bytes) -> list[bytes]:
        return [self._share(data, worker) for worker in range(self._workers)]

    def _share(self, data: bytes, sender: int) -> bytes:
        """The sender's `data`. torch's own collectives for objects would pickle them."""
        if self._workers == 1:
            return data
        dist.broadcast(size := torch.tensor(len(data)), sender, self._group)
        shared = bytearray(data if self._worker == sender else int(size))
        if shared:
            dist.broadcast(torch.frombuffer(shared, dtype=torch.uint8), sender, self._group)
        return bytes(shared)


def paging_group() -> "dist.ProcessGroup":
    """For the threads that page adapters in. Every worker of the rank must call this."""
    group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=_NEVER)
    return group


def follow_paging(make_pager: Callable[[], Pager]) -> None:
    """On a follower. Making a pager waits for the lead's, so that too happens on the new thread."""
    threading.Thread(target=lambda: make_pager().follow(), name="paging", daemon=True).start()
