"""Log-probabilities from the raw logits, before any penalty, bias or temperature."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adapter.results import Score

SCORED_AT_ONCE = 64  # prompt tokens whose logits exist at one time


def read_scores(logprobs: Tensor, tokens: Sequence[int], tops: Sequence[int]) -> list[Score]:
    """For each row of `logprobs`: its token's score, beside as many of the likeliest as `tops` says."""
    own = logprobs.gather(1, torch.tensor(tokens, device=logprobs.device)[:, None])[:, 0].tolist()
    values, indices = logprobs.topk(max(tops))
    return [
        Score(logprob, list(zip(ids[:top], likeliest[:top], strict=True)))
        for logprob, ids, likeliest, top in zip(own, indices.tolist(), values.tolist(), tops, strict=True)
    ]
