"""The keys that one of --cp's workers holds: block i of every sequence belongs to stripe i % ways."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from node.kernels.batch import Ints

NO_KEYS = -1e30  # the log-sum-exp of a token that sees none. It is finite, since -inf minus -inf is NaN.


class Stripe(NamedTuple):
    number: int = 0
    ways: int = 1

    def before(self, positions: Ints, block_size: int) -> Ints:
        """How many of its keys lie before each position."""
        rounds, within = np.divmod(positions, block_size * self.ways)
        own: Ints = rounds * block_size + np.clip(within - self.number * block_size, 0, block_size)
        return own


class Partial(NamedTuple):
    """Asks for attention over one stripe, and for the weight of that result among those of the other stripes.

    The output must start as zeros and `lse` as `NO_KEYS`, since nothing may be written for a token that sees no key.
    """

    stripe: Stripe
    lse: Tensor  # float32 [tokens, heads]: the natural logarithm of the softmax's sum
