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


def run_layers(shard: Model, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
    """Takes the stage's input, and passes its output on, unless it is the last and has the `wanted` rows."""
    part = shard.part
    tokens = -(-len(batch) // part.sharding.cp)  # that this worker takes through the model
    if shard.inbox:
        part.receive(shard.inbox.rows(tokens), part.stage - 1)()
    hidden = shard.forward(batch, cache, wanted if part.last else range(tokens))
    if not part.last:
        part.send(hidden.contiguous(), part.stage + 1)
    return hidden


def run_stage(shard: Model, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Arrival:
    """Every worker calls this. Only the first worker of a holder in the first stage gets any rows back."""
    part = shard.part
    # A row comes back even if none is wanted. It tells the lead's GPU that all the stages have written their caches.
    returned = list(wanted) or [0]
    hidden = run_layers(shard, batch, cache, returned)
    if part.last and not part.tp_rank:
        part.send(hidden.contiguous(), 0)
    final = hidden.new_empty(len(returned), shard.hidden_size)
    if not part.first or part.tp_rank:
        return lambda: final[:0]
    arrive = part.receive(final, part.sharding.pp - 1)

    def wait() -> Tensor:
        arrive()
        return final[: len(wanted)]

    return wait
