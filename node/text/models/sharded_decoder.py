"""The tuned decoder, split among workers. All of them make the same calls, and meet in collectives.

A tier is the `tp` workers that share a run of layers. Each has the whole hidden state, and adds its own heads' or
channels' share to it. The first tier also holds the vocabulary, both to embed and to score, so the final hidden state
comes back to it, and the logits end on the lead.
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

PIECE_TOKENS = 128  # each piece of a step reads the weights again, which fewer tokens would not repay


class ShardedDecoder(Decoder):
    def __init__(self, folder: Path, settings: ModelSettings, device: str, part: Part) -> None:
        self._part, self._tp, self._pp = part, part.sharding.tp, part.sharding.pp
        self._tier, _ = dist.new_subgroups(self._tp)
        super().__init__(folder, settings, device, part)
        self._replayable &= self._tp == 1  # a recording holds nothing but kernels

    @torch.inference_mode()
    def forward(self, batch: Batch, cache: KvCache, wanted: Sequence[int] | Tensor) -> Tensor:
        """Workers outside the first tier get no rows back."""
        if self._pp == 1:
            return super().forward(batch, cache, wanted)
        part, back = self._part, (self._pp - 1) * self._tp
        wanted = wanted.tolist() if isinstance(wanted, Tensor) else list(wanted)
        final = torch.empty(len(wanted), self.hidden_size, device=self.device)
        # While one tier runs a piece, the tier before it runs the next.
        for first, piece in _pieces(batch, self._pp):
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
        """For the first tier. Only the lead's `hidden` counts, and only the lead gets the whole vocabulary's."""
        if self._tp == 1:
            return super().logits(hidden)
        hidden = hidden.float().contiguous()
        dist.broadcast(hidden, 0, self._tier)
        own = super().logits(hidden)
        widths = [len(Part(self._part.sharding, place).share(self.vocab_size)) for place in range(self._tp)]
        padded = torch.nn.functional.pad(own, (0, max(widths) - own.shape[1]))
        shares = [torch.empty_like(padded) for _ in widths] if self._part.worker == 0 else None
        dist.gather(padded, shares, 0, self._tier)
        return torch.cat([share[:, :width] for share, width in zip(shares, widths, strict=True)], 1) if shares else own

    def _enter(self, tokens: Sequence[int], hidden: Tensor) -> None:
        if not self._part.first:
            dist.recv(hidden, self._part.worker - self._tp)
            return
        held = self._part.share(self.vocab_size)
        super()._enter([token - held.start if token in held else 0 for token in tokens], hidden)
        if self._tp > 1:
            hidden.masked_fill_(torch.tensor([token not in held for token in tokens], device=self.device)[:, None], 0)
            dist.all_reduce(hidden, group=self._tier)

    def _add_product(self, x: Tensor, matrix: Matrix, hidden: Tensor) -> None:
        # The sum must count the old state once, so all workers but one overwrite it.
        self.kernels.linear(x, matrix, hidden, add=self._part.place == 0)
        if self._tp > 1:
            dist.all_reduce(hidden, group=self._tier)

    def _add_mixture(self, outputs: Tensor, hidden: Tensor) -> None:
        if self._part.place:
            hidden.zero_()
        super()._add_mixture(outputs, hidden)
        if self._tp > 1:
            dist.all_reduce(hidden, group=self._tier)


def _pieces(batch: Batch, most: int) -> Iterator[tuple[int, Batch]]:
    """Runs of the batch's tokens, each with the index of its first. A row may be cut, as a long prompt is."""
    count = max(1, min(most, len(batch) // PIECE_TOKENS))
    for index in range(count):
        first, end = index * len(batch) // count, (index + 1) * len(batch) // count
        cuts = ((span, max(first, span.first), min(end, span.first + span.length)) for span in batch.spans)
        yield (
            first,
            Batch((batch.tokens[a:b], span.start + a - span.first, span.blocks) for span, a, b in cuts if a < b),
        )
