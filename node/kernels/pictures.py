"""The slots of pictures in a batch, and how a model takes their embeddings."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from torch import Tensor

from node.kernels.device import upload


class Wiring(Struct, frozen=True, kw_only=True):
    """What a vision model's own code does between its tower and its text trunk, as it was seen to at start-up."""

    slot: int  # the token whose embedding the tower gives
    filler: int  # the token that the trunk looks up in its place, which matters if it has inputs for each layer
    width: int  # of an embedding
    axes: int = 0  # of positions, if there are several
    # The trunk's arguments that take a mask of the slots, and a list of further features for its first layers.
    mask_argument: str = ""
    deep_argument: str = ""
    deep_layers: int = 0
    # Whether a run of slots attends both ways, in layers without a window and in those with one.
    bidirectional: tuple[bool, bool] = (False, False)

    @property
    def features(self) -> int:
        return self.width * (1 + self.deep_layers)


class Slots(Struct, frozen=True):
    """Where a batch has them. A tensor of [slots, wiring.features] goes with this."""

    wiring: Wiring
    indices: list[int]  # in the batch, rising
    positions: list[list[int]]  # for each axis, of all the batch's tokens


def pictures_among(slots: Slots, features: Tensor, tokens: Sequence[int], padding: int = 0) -> tuple[Slots, Tensor]:
    """For a batch of only these tokens, in rising order, followed by some of padding."""
    _, indices, rows = np.intersect1d(np.array(tokens, np.int64), slots.indices, return_indices=True)
    positions = [[axis[token] for token in tokens] + [0] * padding for axis in slots.positions]
    return Slots(slots.wiring, indices.tolist(), positions), features[upload(rows, features.device)]
