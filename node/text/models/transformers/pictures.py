"""Has a text trunk take the pictures in a batch, as the multimodal model around it would have."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from node.kernels.batch import Batch, pack_rotary_positions
from node.kernels.device import upload_indices


@contextmanager
def trunk_inputs(trunk: Any, batch: Batch, device: torch.device) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """The positions and any further arguments. Meanwhile the trunk's embedding gives the tower's for each slot."""
    positions = batch.on_device(device, pack_rotary_positions).long()
    if batch.pictures is None:
        yield positions, {}
        return
    slots, features = batch.pictures
    wiring, indices = slots.wiring, upload_indices(slots.indices, device)
    embeddings, *deep = features.split(wiring.width, dim=1)
    arguments: dict[str, Any] = {wiring.deep_argument: deep} if deep else {}
    if wiring.mask_argument:
        arguments[wiring.mask_argument] = torch.zeros_like(positions, dtype=torch.bool).index_fill(0, indices, 1)[None]
    if wiring.axes:
        positions = upload_indices(slots.positions, device)

    def place(_: Any, __: Any, looked_up: Tensor) -> Tensor:
        return looked_up.index_copy(1, indices, embeddings[None].to(looked_up.dtype))

    with trunk.get_input_embeddings().register_forward_hook(place):
        yield positions, arguments


def bidirectional_runs(batch: Batch, windowed: bool) -> list[tuple[slice, Batch]]:
    """Each run of slots that such a layer attends both ways in: where it is in the batch, and a batch of it alone."""
    if batch.pictures is None or not batch.pictures[0].wiring.bidirectional[windowed]:
        return []
    indices, runs = np.array(batch.pictures[0].indices), []
    for span in batch.spans:
        own = indices[(indices >= span.first) & (indices < span.first + span.length)]
        for run in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1) if len(own) else ():
            first = int(run[0])
            row = [0] * len(run), span.start + first - span.first, *span.tables
            runs.append((slice(first, first + len(run)), Batch([row])))
    return runs
