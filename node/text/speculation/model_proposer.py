"""What a draft model and a head have in common: an annex to the cache, and a loop that samples token after token."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from node.cache.annex import Annex
from node.cache.layout import CacheLayout
from node.kernels.device import download, upload
from node.kernels.interface import Kernels
from node.text.models.model import Model
from node.text.sampling.device_sampler import pick_on_device
from node.text.sampling.sampler import is_greedy, pick_tokens
from node.text.sampling.step_sampler import has_triton
from node.text.speculation.proposer import Proposer, Stem
from node.text.step import Proposal

# Feeds each stem the last token of its proposal, and gives the next logits. The numbers are the stems' rows in the
# previous logits.
Feed = Callable[[list[int], list[tuple[Stem, Proposal]]], Tensor]


class ModelProposer(Proposer):
    """It is made in two stages: its weights count against the rank's memory before the cache is sized."""

    max_depth = 8
    runs_model = True
    annex: Annex

    def __init__(self, kernels: Kernels, layout: CacheLayout, weight_bytes: int, hidden_size: int = 0) -> None:
        self._kernels, self._layout, self._hidden_size = kernels, layout, hidden_size
        self.weight_bytes = weight_bytes
        self.page_bytes = Annex.page_bytes(layout, hidden_size)

    def start(self, target: Model, pages: int) -> None:
        """Takes the target as the runner will call it, and the size of its cache."""
        self.annex = Annex(self._layout, pages, self._kernels.device, self._hidden_size)

    def _sample(self, stems: Sequence[Stem], logits: Tensor, feed: Feed) -> list[Proposal]:
        """`logits` are for each stem's first token."""
        proposals = [Proposal([], []) for _ in stems]
        growing = list(zip(stems, proposals, strict=True))
        while True:
            kept = []
            for row, (token, confidence) in enumerate(self._pick(logits, growing)):
                stem, proposal = growing[row]
                if math.isfinite(confidence):
                    proposal.tokens.append(token)
                    proposal.confidences.append(confidence)
                    if stem.wants_more(proposal.confidences) and self._reaches(stem, proposal):
                        kept.append(row)
            if not kept:
                return proposals
            growing = [growing[row] for row in kept]
            logits = feed(kept, growing)

    def _reaches(self, stem: Stem, proposal: Proposal) -> bool:
        """Whether the model can be fed the proposal's last token."""
        return True

    def _pick(self, logits: Tensor, growing: list[tuple[Stem, Proposal]]) -> list[tuple[int, float]]:
        """With the noise that the target will use, so that the two agree about as often as their distributions allow.

        A token's confidence is its probability at the request's temperature, or at 1 if that is 0.
        """
        samplings = [stem.row.work.sampling for stem, _ in growing]
        indices = [len(stem.output) + len(proposal.tokens) for stem, proposal in growing]
        temperatures = [[1.0 if is_greedy(sampling) else sampling.temperature] for sampling in samplings]
        device = logits.device
        with self._kernels.beside_torch():
            if device.type != "cpu" or self._kernels.recordable:
                tokens, _ = pick_on_device(logits, samplings, indices, triton=has_triton(self._kernels))
            else:
                tokens = torch.tensor([token or 0 for token in pick_tokens(logits, samplings, indices)])
            chances = (logits / upload(np.array(temperatures, np.float32), device)).softmax(1)
            picked = download(device, tokens, chances.gather(1, tokens[:, None])[:, 0])
        return list(zip(*picked(), strict=True))
