"""Baton's decoder in pipeline stages. All workers make the same calls.

A stage is the `tp` workers that share consecutive layers. The first stage holds both the embedding and the output head,
so the final hidden state comes back to that stage, and the logits end on the lead.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from node.cache.layout import Cache
from node.kernels.batch import Batch, DeviceTokens, token_ids
from node.kernels.device import upload
from node.kernels.static_batch import StaticBatch
from node.text.models.decoder import Decoder

MICRO_BATCH_TOKENS = 128  # the least in a micro-batch, since each one reads the weights again


class PipelinedDecoder(Decoder):
    @torch.inference_mode()
    def forward(self, batch: Batch, cache: Cache, wanted: Sequence[int]) -> Tensor:
        """Workers outside the first pipeline stage get no rows back."""
        part, pp = self.part, self.part.sharding.pp
        final = torch.empty(len(wanted), self.hidden_size, dtype=self.kernels.activation_dtype, device=self.device)
        # While one stage runs a micro-batch, the stage before it runs the next.
        for first, piece in _micro_batches(batch, pp, self.device):
            rows = [row for row, token in enumerate(wanted) if first <= token < first + len(piece)]
            hidden = super().forward(piece, cache, [wanted[row] - first for row in rows])
            if not part.last:
                dist.send(hidden, part.peer(part.stage + 1))
            elif piece is batch:
                final = hidden
            else:
                final.index_copy_(0, upload(np.array(rows, np.int64), self.device), hidden)
        if wanted and part.last:
            dist.send(final, part.peer(0))
        elif wanted and part.first:
            dist.recv(final, part.peer(pp - 1))
        return final if part.first else final[:0]

    def _fill_input(self, tokens: Sequence[int], hidden: Tensor) -> None:
        if self.part.first:
            super()._fill_input(tokens, hidden)
        else:
            dist.recv(hidden, self.part.peer(self.part.stage - 1))


def _micro_batches(batch: Batch, most: int, device: torch.device) -> Iterator[tuple[int, Batch]]:
    """Consecutive slices of the batch, each with the index of its first token. A row may span two slices."""
    count = min(most, len(batch) // MICRO_BATCH_TOKENS)
    if count < 2 or isinstance(batch, StaticBatch):
        yield 0, batch
        return
    ids = token_ids(batch.tokens, device)
    for index in range(count):
        first, end = index * len(batch) // count, (index + 1) * len(batch) // count
        cuts = [(span, max(first, span.first), min(end, span.first + span.length)) for span in batch.spans]
        piece = Batch(([0] * (b - a), span.start + a - span.first, *span.tables) for span, a, b in cuts if a < b)
        piece.tokens = DeviceTokens(ids[first:end])
        piece.loras = [slot for slot, (_, a, b) in zip(batch.loras, cuts, strict=False) if a < b]
        yield first, piece
