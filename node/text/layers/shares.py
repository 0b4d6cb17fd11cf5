"""Takes a worker's share out of a tensor that has every worker's heads or channels, and puts its result back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from node.kernels.device import upload_indices


class Channels:
    """Any channels of a tensor's last axis."""

    def __init__(self, own: Sequence[int], total: int) -> None:
        """`own` is sorted."""
        self.own, self.total = own, total
        runs = (
            [own]
            if isinstance(own, range)
            else [run.tolist() for run in np.split(np.array(own), np.flatnonzero(np.diff(own) > 1) + 1)]
        )
        self.ranges = [range(run[0], run[-1] + 1) for run in runs if run]
        self._indices: dict[torch.device, Tensor] = {}

    def __len__(self) -> int:
        return len(self.own)

    def take(self, x: Tensor, dim: int = -1) -> Tensor:
        if len(self.ranges) == 1:
            return x.narrow(dim, self.own[0], len(self))
        return x.index_select(dim, self._index(x.device))

    def spread(self, x: Tensor) -> Tensor:
        """Undoes `take`, with zeros in the other channels."""
        if len(self.ranges) == 1:
            return functional.pad(x, (self.own[0], self.total - self.ranges[0].stop))
        return x.new_zeros(*x.shape[:-1], self.total).index_copy_(-1, self._index(x.device), x)

    def _index(self, device: torch.device) -> Tensor:
        if device not in self._indices:
            self._indices[device] = upload_indices(self.own, device)
        return self._indices[device]


class Heads(NamedTuple):
    """Some of a layer's heads, and the heads of keys that they read."""

    own: range
    total: int
    keys: range
    total_keys: int

    def take(self, x: Tensor, dim: int = 1) -> Tensor:
        """The axis may hold any number of channels for each head."""
        return _narrowed(x, dim, self.own, self.total)

    def take_keys(self, x: Tensor) -> Tensor:
        return _narrowed(x, 1, self.keys, self.total_keys)

    def spread(self, x: Tensor) -> Tensor:
        """Undoes `take` for [tokens, heads, channels], with zeros in the other heads."""
        return functional.pad(x, (0, 0, self.own.start, self.total - self.own.stop))


def _narrowed(x: Tensor, dim: int, own: range, total: int) -> Tensor:
    size = x.shape[dim] // total
    return x.narrow(dim, own.start * size, len(own) * size)
