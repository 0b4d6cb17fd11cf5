"""Passes a step from one pipeline stage to the next. A model knows nothing of this but its layers and its inbox.

The first stage holds both the embedding and the output head, so the last one sends the final hidden states back to it.
No stage waits for that before it starts its next step, which is how several steps are in flight.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from node.cache.layout import Cache
from node.kernels.batch import Batch
from node.text.models.model import Model

Arrival = Callable[[], Tensor]  # waits for a step to pass every stage, and gives what `Model.forward` would


class Pipelined(Protocol):
    def start(self, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Arrival:
        """Runs the first stage. Call the results in the order of their steps."""


def run_stage(shard: Model, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Arrival:
    """Every worker calls this. Only the first worker of a holder in the first stage gets any rows back."""
    part = shard.part
    if shard.inbox:
        part.receive(shard.inbox.rows(len(batch)), part.stage - 1)()
    # A row comes back even if none is wanted. It tells the lead's GPU that all the stages have written their caches.
    returned = list(wanted) or [0]
    hidden = shard.forward(batch, cache, returned if part.last else range(len(batch)))
    if not part.last or not part.tp_rank:
        part.send(hidden.contiguous(), (part.stage + 1) % part.sharding.pp)
    final = hidden.new_empty(len(returned), shard.hidden_size)
    if not part.first or part.tp_rank:
        return lambda: final[:0]
    arrive = part.receive(final, part.sharding.pp - 1)

    def wait() -> Tensor:
        arrive()
        return final[: len(wanted)]

    return wait
