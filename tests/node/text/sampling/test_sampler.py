import math

import pytest
import torch
from msgspec import structs

from adapter.work import Sampling
from node.text.sampling.sampler import pick_tokens


def reference(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """The distribution, by way of a sort."""
    p = (logits.double() / sampling.temperature).softmax(0)
    p[p < sampling.min_p * p.max()] = 0
    if sampling.top_k:
        p[p < p.topk(min(sampling.top_k, len(p))).values[-1]] = 0
    ordered, order = (p / p.sum()).sort(descending=True)
    p[order[ordered.cumsum(0) - ordered >= sampling.top_p]] = 0
    return p / p.sum()


def noise(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def draws(logits: torch.Tensor, sampling: Sampling, count: int) -> list:
    return pick_tokens(logits.expand(count, -1), [sampling] * count, range(count))


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=1.0),
        Sampling(temperature=0.3),
        Sampling(temperature=0.8, top_p=0.95),
        Sampling(temperature=2.0, top_p=0.1),
        Sampling(temperature=1.5, top_k=5),
        Sampling(temperature=1.5, top_k=300),
        Sampling(temperature=1.0, top_k=10**6),
        Sampling(temperature=1.0, min_p=0.1),
        Sampling(temperature=1.5, top_k=30, top_p=0.7, min_p=0.05),
    ],
    ids=repr,
)
def test_draws_follow_the_distribution_that_a_sort_gives(sampling):
    logits, count = noise(1000) * 2, 8000
    expected = reference(logits, sampling) * count
    seen = torch.bincount(torch.tensor(draws(logits, sampling, count)), minlength=len(logits)).double()
    assert seen[expected == 0].sum() == 0
    common = expected >= 10
    seen, expected = (torch.cat([x[common], x[~common].sum()[None]]) for x in (seen, expected))
    chi_squared = ((seen - expected) ** 2 / expected.clamp_min(1)).sum()
    assert chi_squared < len(seen) + 4 * math.sqrt(2 * len(seen))


def test_a_pick_depends_on_its_seed_and_output_index_and_not_on_its_batch():
    logits = noise(12, 5000) * 3
    kinds = [Sampling(), Sampling(0.9, top_p=0.5), Sampling(1.2, top_k=7), Sampling(2.0, top_k=900, min_p=0.01)]
    samplings = [structs.replace(kinds[row % 4], seed=2**64 - 1 - row) for row in range(12)]
    together = pick_tokens(logits, samplings, range(12))
    assert together == [pick_tokens(logits[row : row + 1], [samplings[row]], [row])[0] for row in range(12)]
    assert together != pick_tokens(logits, samplings, range(1, 13))
    assert together != pick_tokens(logits, [structs.replace(s, seed=0) for s in samplings], range(12))


def test_rounding_errors_seldom_change_a_pick():
    logits, sampling = noise(5000) * 2, Sampling(temperature=1.0, top_p=0.95)
    exact, rounded = draws(logits, sampling, 1000), draws(logits + noise(5000, seed=1) * 1e-4, sampling, 1000)
    assert sum(a != b for a, b in zip(exact, rounded, strict=True)) <= 1


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(temperature=1e-300),
        Sampling(temperature=2e-5),
        Sampling(temperature=1.0, top_k=1),
        Sampling(temperature=1.0, top_p=1e-300),
        Sampling(temperature=1.0, top_p=0.0),
        Sampling(temperature=1.0, min_p=1.0),
    ],
    ids=repr,
)
def test_the_narrowest_settings_pick_the_best_token(sampling):
    logits = noise(777)
    assert set(draws(logits, sampling, 50)) == {logits.argmax().item()}


@pytest.mark.parametrize("sampling", [Sampling(math.inf), Sampling(1e30, top_k=50), Sampling(9.0, top_p=0.99)])
def test_a_masked_token_is_never_picked(sampling):
    logits = torch.full((777,), -math.inf)
    logits[[3, 776]] = torch.tensor([1.0, 0.0])
    assert set(draws(logits, sampling, 200)) == {3, 776}


def test_tokens_that_tie_at_the_cut_all_stay():
    logits = torch.tensor([1.0, 1.0, 1.0, 0.0])
    assert set(draws(logits, Sampling(1.0, top_k=2), 200)) == {0, 1, 2}
    assert set(draws(logits, Sampling(1.0, top_p=0.1), 200)) == {0, 1, 2}


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_with_no_finite_best_gets_no_token_and_spares_the_others(temperature):
    logits = noise(4, 300)
    logits[0, 17], logits[1, 5], logits[2], logits[3, 9] = math.nan, math.inf, -math.inf, 1e30
    assert pick_tokens(logits, [Sampling(temperature, top_p=0.9)] * 4, [0] * 4) == [None, None, None, 9]
