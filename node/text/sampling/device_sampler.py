"""The sampler for a GPU. It never waits for the device, so its tokens can feed a step that is already queued.

It makes the same two-level draw as `sampler`, with the same noise, but finds the top-p nucleus by sorting, since
rejection takes an unknown number of rounds. So with top-p, the two share a distribution but may differ for one seed.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from adapter.work import Sampling
from node.kernels.device import upload
from node.text.sampling.sampler import GROUP, is_greedy, noise_for


def pick_on_device(logits: Tensor, samplings: Sequence[Sampling], indices: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Each row's token and greatest logit. If that logit is not finite, the token is arbitrary but in range."""
    peaks, tokens = logits.max(1)
    if rows := [i for i, sampling in enumerate(samplings) if not is_greedy(sampling)]:
        chosen, index = [samplings[i] for i in rows], upload(np.array(rows), logits.device)
        weights = _weigh(logits.index_select(0, index).sub_(peaks.index_select(0, index)[:, None]), chosen)
        drawn = _draw(weights, [(samplings[i].seed, indices[i], 0) for i in rows])
        tokens.index_copy_(0, index, drawn.clamp_(max=logits.shape[1] - 1))
    return tokens, peaks


def _weigh(below_peak: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Probabilities after temperature, min-p, top-k and top-p, scaled so that the greatest is 1."""
    vocab, device = below_peak.shape[1], below_peak.device
    # The least scale is not 0, since 0 times a masked token's -inf is NaN.
    parameters = [
        (max(math.log2(math.e) / s.temperature, 1e-30), min(s.min_p, 1), s.top_p if s.top_p < 1 else 2)
        for s in samplings
    ]
    scales, floors, top_ps = upload(np.array(parameters, np.float32), device).split(1, dim=1)
    weights = below_peak.mul_(scales).exp2_()
    ranks = [s.top_k if 0 < s.top_k < vocab else vocab for s in samplings]
    nucleus = any(s.top_p < 1 for s in samplings)
    if nucleus or min(ranks) < vocab:
        # Tokens that tie at the top-k cutoff all stay and count towards top-p, so top-p needs a full sort.
        ordered = weights.sort(descending=True).values if nucleus else weights.topk(max(ranks)).values
        floors = floors.maximum(ordered.gather(1, upload(np.array(ranks)[:, None] - 1, device)))
        if nucleus:
            sums = ordered.masked_fill(ordered < floors, 0).cumsum(1)
            last = torch.searchsorted(sums, top_ps * sums[:, -1:]).clamp_(max=vocab - 1)
            floors = floors.maximum(ordered.gather(1, last))
    return weights.masked_fill_(weights < floors, 0)


def _draw(weights: Tensor, keys: Sequence[tuple[int, int, int]]) -> Tensor:
    table = functional.pad(weights, (0, -weights.shape[1] % GROUP)).view(len(weights), -1, GROUP)
    noise = upload(noise_for(keys, GROUP + table.shape[1]), weights.device)
    groups = (table.sum(2) / noise[:, GROUP:]).argmax(1)
    candidates = table.gather(1, groups[:, None, None].expand(-1, 1, GROUP))[:, 0]
    return groups * GROUP + (candidates / noise[:, :GROUP]).argmax(1)
