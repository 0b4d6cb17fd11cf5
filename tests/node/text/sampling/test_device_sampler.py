import math

import pytest
import torch
from msgspec import structs

from adapter.work import Sampling
from node.text.sampling.device_sampler import pick_on_device
from node.text.sampling.sampler import pick_tokens
from tests.node.text.sampling.test_sampler import noise, reference

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def draws(logits, sampling, count, device):
    return pick_on_device(logits.to(device).expand(count, -1), [sampling] * count, range(count))[0].cpu()


def test_without_top_p_it_picks_what_the_cpu_picks(device):
    logits = noise(40, 5000) * 3
    kinds = [Sampling(), Sampling(0.3), Sampling(1.2, top_k=7), Sampling(2.0, top_k=900, min_p=0.01), Sampling(9e9)]
    samplings = [structs.replace(kinds[row % 5], seed=2**64 - 1 - row) for row in range(40)]
    expected = pick_tokens(logits, samplings, range(40))
    assert pick_on_device(logits.to(device), samplings, range(40))[0].tolist() == expected
    samplings[0] = Sampling(1.0, top_p=0.5)  # now every row is sorted
    assert pick_on_device(logits.to(device), samplings, range(40))[0].tolist()[1:] == expected[1:]


@pytest.mark.parametrize("sampling", [Sampling(0.8, top_p=0.95), Sampling(1.5, top_k=30, top_p=0.7, min_p=0.05)])
def test_top_p_draws_follow_the_distribution(device, sampling):
    logits, count = noise(300) * 2, 4000
    expected = reference(logits, sampling) * count
    seen = torch.bincount(draws(logits, sampling, count, device), minlength=len(logits))
    assert torch.equal(seen > 0, expected > 0)
    kept = int((expected > 0).sum())
    assert ((seen - expected) ** 2 / expected.clamp_min(1)).sum() < kept + 4 * math.sqrt(2 * kept)


@pytest.mark.parametrize("sampling", [Sampling(1.0, top_k=2), Sampling(1.0, top_p=0.0), Sampling(1.0, min_p=1.0)])
def test_tokens_that_tie_at_the_cut_all_stay(device, sampling):
    assert set(draws(torch.tensor([1.0, 1.0, 1.0, 0.0]), sampling, 200, device).tolist()) == {0, 1, 2}


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0), Sampling(math.inf, top_k=5, top_p=0.9)])
def test_a_broken_row_is_flagged_and_its_token_is_safe_to_feed(device, sampling):
    logits = noise(4, 300)
    logits[0, 17], logits[1, 5], logits[2:], logits[3, 9] = math.nan, math.inf, -math.inf, 1.0
    tokens, peaks = pick_on_device(logits.to(device), [sampling] * 4, [0] * 4)
    assert peaks.isfinite().tolist() == [False, False, False, True]
    assert (tokens[3], 0 <= tokens.min() <= tokens.max() < 300) == (9, True)
