"""Picks one token from each row of logits, on a CPU: temperature, then min-p, top-k and top-p.

A draw takes the argmax of `weight / exponential noise` (the Gumbel-max trick) twice: over groups of the vocabulary,
then within the chosen group. So it needs hundreds of random numbers, not one per token. Rounding changes an argmax only
if the two best nearly tie, whereas it moves every later boundary of a cumulative sum.
"""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adapter.work import Sampling

GROUP = 256
GREEDY_BELOW = 1e-5  # a lower temperature is greedy
LOW_TEMPERATURE = 0.5  # below this, tiny weights are dropped first, since subnormals make exp2 slow
NEGLIGIBLE = -80.0  # log2 of a weight too small ever to be drawn


def pick_tokens(logits: Tensor, samplings: Sequence[Sampling], indices: Sequence[int]) -> list[int | None]:
    """A token for each row of float32 `logits`, or None where the row's greatest logit is not finite.

    `indices` holds each token's index in its output. The noise depends only on that index and the seed.
    """
    tokens, peaks = _best(logits)
    picked = [token if math.isfinite(peak) else None for token, peak in zip(tokens, peaks, strict=True)]
    rows = [i for i, s in enumerate(samplings) if not is_greedy(s) and picked[i] is not None]
    if rows:
        chosen = [samplings[i] for i in rows]
        weights = _weigh(logits if len(rows) == len(logits) else logits[rows], [peaks[i] for i in rows], chosen)
        for i, token in zip(rows, _draw(weights, chosen, [indices[i] for i in rows]), strict=True):
            picked[i] = token
    return picked


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < GREEDY_BELOW or sampling.top_k == 1


def _best(logits: Tensor) -> tuple[list[int], list[float]]:
    """Each row's first greatest logit, as index and value. A NaN counts as the greatest."""
    array = logits.numpy()  # numpy's argmax is vectorised, and torch's is not
    tokens = array.argmax(1).tolist()
    return tokens, [array.item(row, token) for row, token in enumerate(tokens)]


def _weigh(logits: Tensor, peaks: list[float], samplings: Sequence[Sampling]) -> Tensor:
    """Probabilities after temperature, min-p and top-k, scaled so that the greatest is 1: [rows, groups, GROUP]."""
    rows, vocab = logits.shape
    weights = logits.new_empty(rows, -(-vocab // GROUP) * GROUP)
    torch.sub(logits, logits.new_tensor(peaks)[:, None], out=weights[:, :vocab])
    # The least scale is not 0, since 0 times a masked token's -inf is NaN.
    weights.mul_(logits.new_tensor([max(math.log2(math.e) / s.temperature, 1e-30) for s in samplings])[:, None])
    weights[:, vocab:] = -math.inf

    floors = [math.log2(min(s.min_p, 1.0)) if s.min_p > 0 else NEGLIGIBLE for s in samplings]
    ranks = [s.top_k if 0 < s.top_k < vocab else 0 for s in samplings]
    if any(ranks):
        greatest = _greatest(weights, max(ranks))
        kth = greatest[range(rows), [rank - 1 for rank in ranks]].tolist()
        floors = [max(floor, value) if rank else floor for floor, value, rank in zip(floors, kth, ranks, strict=True)]
    # `threshold_` drops what is at or below its limit, and what equals the floor must stay.
    limits = (np.nextafter(np.array(floors, np.float32), np.float32(-np.inf)) - np.float32(1e-30)).tolist()
    for row, sampling in enumerate(samplings):
        if ranks[row] or sampling.min_p > 0 or sampling.temperature < LOW_TEMPERATURE:
            torch.threshold_(weights[row], limits[row], -math.inf)
    return weights.exp2_().view(rows, -1, GROUP)


def _greatest(values: Tensor, count: int) -> Tensor:
    """Each row's `count` greatest values, in falling order. They lie in the `count` columns with the highest peaks."""
    table = values.view(len(values), 32, -1)
    if count * 4 < table.shape[2]:
        columns = table.amax(1).topk(count, sorted=False).indices
        values = table.gather(2, columns[:, None].expand(-1, 32, -1)).flatten(1)
    return values.topk(count).values


def _draw(weights: Tensor, samplings: Sequence[Sampling], indices: Sequence[int]) -> list[int]:
    """Draws from each row's top-p nucleus by rejection, which needs no sort. Overwrites `weights`.

    A token is in the nucleus if the heavier tokens together fall short of top-p. If it is not, then only heavier ones
    can be, so the next round draws from those. That halves the excess on average, and the heaviest token always passes.
    """
    sums = weights.sum(2).numpy()  # these arrays are small, and numpy's calls cost less than torch's
    top_ps = np.array([s.top_p if s.top_p < 1 else np.inf for s in samplings])
    limits = np.maximum(top_ps * sums.sum(1), 0.5)  # the heaviest weighs 1, so 0.5 admits it alone
    tokens = np.zeros(len(samplings), np.int64)
    rows = np.arange(len(samplings))
    round_ = 0
    while len(rows):
        noise = noise_for([(samplings[i].seed, indices[i], round_) for i in rows.tolist()], GROUP + sums.shape[1])
        left = sums[rows]
        groups = (left / noise[:, GROUP:]).argmax(1)
        index = torch.from_numpy(rows * sums.shape[1] + groups)
        candidates = weights.view(-1, GROUP).index_select(0, index).numpy()
        members = (candidates / noise[:, :GROUP]).argmax(1)
        tokens[rows] = groups * GROUP + members
        drawn = candidates[np.arange(len(rows)), members]
        # Heavier tokens lie only in groups that outweigh the drawn one. That bound settles most rows without a pass.
        doubtful = (left * (left >= drawn[:, None])).sum(1) - drawn >= limits[rows]
        rows = rows[doubtful]
        if len(rows):
            pivots = zip(rows.tolist(), drawn[doubtful].tolist(), strict=True)
            heavier = [torch.threshold_(weights[i], pivot, 0.0).sum(1) for i, pivot in pivots]
            sums[rows] = torch.stack(heavier).numpy()
            rows = rows[sums[rows].sum(1) >= limits[rows]]
        round_ += 1
    return [int(token) for token in tokens]


def noise_for(keys: Sequence[tuple[int, int, int]], count: int) -> NDArray[np.float64]:
    """Positive, exponentially distributed numbers, [keys, count]. A hash gives the same bits on every machine."""
    stream = b"".join(hashlib.shake_128(struct.pack("<3Q", *key)).digest(4 * count) for key in keys)
    uniform = (np.frombuffer(stream, "<u4").reshape(len(keys), count) + 0.5) / 2**32
    noise: NDArray[np.float64] = -np.log(uniform)
    return noise
