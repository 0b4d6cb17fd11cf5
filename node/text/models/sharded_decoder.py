"""The tuned decoder, split among workers. All of them make the same calls, and meet in collectives.

A pipeline stage is the `tp` workers that share consecutive layers. Each worker has the whole hidden state, and adds its
own heads' or channels' share to it. The first stage holds both the embedding and the output head, so the final hidden
state comes back to that stage, and the logits end on the lead.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from node.cache.kv_cache import KvCache
from node.kernels.batch import Batch
from node.kernels.interface import Matrix
from node.settings import ModelSettings
from node.text.models.decoder import Decoder
from node.text.models.part import Part

MICRO_BATCH_TOKENS = 128  # the least in a micro-batch, since each one reads the weights again


class ShardedDecoder(Decoder):
    def __init__(self, folder: Path, settings: ModelSettings, device: str, part: Part) -> None:
        self._part, self._tp, self._pp = part, part.sharding.tp, part.sharding.pp
        self._tp_group, _ = dist.new_subgroups(self._tp)
        super().__init__(folder, settings, device, part)
        self._replayable &= self._tp == 1  # a recording can't hold an all-reduce

    @torch.inference_mode()
    def forward(self, batch: Batch, cache: KvCache, wanted: Sequence[int] | Tensor) -> Tensor:
        """Workers outside the first pipeline stage get no rows back."""
        if self._pp == 1:
            return super().forward(batch, cache, wanted)
        part, back = self._part, (self._pp - 1) * self._tp
        wanted = wanted.tolist() if isinstance(wanted, Tensor) else list(wanted)
        final = torch.empty(len(wanted), self.hidden_size, device=self.device)
        # While one stage runs a micro-batch, the stage before it runs the next.
        for first, piece in _micro_batches(batch, self._pp):
            rows = [row for row, token in enumerate(wanted) if first <= token < first + len(piece)]
            hidden = super().forward(piece, cache, [wanted[row] - first for row in rows])
            if part.last:
                final[rows] = hidden
            else:
                dist.send(hidden, part.worker + self._tp)
        if wanted and part.last:
            dist.send(final, part.worker - back)
        elif wanted and part.first:
            dist.recv(final, part.worker + back)
        return final if part.first else final[:0]

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Tensor:
        """For the first pipeline stage. The lead broadcasts its `hidden`, and alone gets the full logits."""
        if self._tp == 1:
            return super().logits(hidden)
        hidden = hidden.float().contiguous()
        dist.broadcast(hidden, 0, self._tp_group)
        own = super().logits(hidden)
        widths = [len(Part(self._part.sharding, tp_rank).share(self.vocab_size)) for tp_rank in range(self._tp)]
        padded = torch.nn.functional.pad(own, (0, max(widths) - own.shape[1]))
        shares = [torch.empty_like(padded) for _ in widths] if self._part.worker == 0 else None
        dist.gather(padded, shares, 0, self._tp_group)
        return torch.cat([share[:, :width] for share, width in zip(shares, widths, strict=True)], 1) if shares else own

    def _fill_input(self, tokens: Sequence[int], hidden: Tensor) -> None:
        if not self._part.first:
            dist.recv(hidden, self._part.worker - self._tp)
            return
        held = self._part.share(self.vocab_size)
        super()._fill_input([token - held.start if token in held else 0 for token in tokens], hidden)
        if self._tp > 1:
            hidden.masked_fill_(torch.tensor([token not in held for token in tokens], device=self.device)[:, None], 0)
            dist.all_reduce(hidden, group=self._tp_group)

    def _add_product(self, x: Tensor, matrix: Matrix, hidden: Tensor) -> None:
        # The all-reduce must count the residual once, so all workers but the first overwrite it.
        self.kernels.linear(x, matrix, hidden, add=self._part.tp_rank == 0)
        if self._tp > 1:
            dist.all_reduce(hidden, group=self._tp_group)

    def _add_mixture(self, outputs: Tensor, hidden: Tensor) -> None:
        if self._part.tp_rank:
            hidden.zero_()
        super()._add_mixture(outputs, hidden)
        if self._tp > 1:
            dist.all_reduce(hidden, group=self._tp_group)


def _micro_batches(batch: Batch, most: int) -> Iterator[tuple[int, Batch]]:
    """Consecutive slices of the batch, each with the index of its first token. A row may span two slices."""
    count = max(1, min(most, len(batch) // MICRO_BATCH_TOKENS))
    for index in range(count):
        first, end = index * len(batch) // count, (index + 1) * len(batch) // count
        cuts = ((span, max(first, span.first), min(end, span.first + span.length)) for span in batch.spans)
        rows = ((batch.tokens[a:b], span.start + a - span.first, span.blocks) for span, a, b in cuts if a < b)
        yield first, Batch(rows)
