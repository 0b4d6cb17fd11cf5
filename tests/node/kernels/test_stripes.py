"""Attention over each stripe of a sequence, merged by log-sum-exp, is attention over the whole."""

import pytest
import torch

from node.cache.kv_cache import CacheShape
from node.kernels.batch import Batch
from node.kernels.gpu import pieces
from node.kernels.reference.backend import ReferenceKernels
from node.kernels.stripe import NO_KEYS, Partial, Stripe
from tests.node.kernels.backends import VARIANTS, native_kernels
from tests.node.kernels.caches import stale_kv_cache
from tests.node.kernels.gpu.devices import assert_close, triton_kernels

HEADS, WAYS, SPARE = 2, 3, 8
BACKENDS = [
    pytest.param(lambda: ReferenceKernels(torch.device("cpu"), torch.float32), id="reference"),
    *(pytest.param(lambda variant=variant: native_kernels(*variant.values), id=variant.id) for variant in VARIANTS),
    pytest.param(lambda: triton_kernels("cpu", torch.float32), id="triton", marks=pytest.mark.interpreted),
    pytest.param(lambda: triton_kernels("cuda", torch.bfloat16), id="cuda", marks=pytest.mark.gpu),
]


def attend(kernels, shape, qkv, cuts, stripe=None, **options):
    """The outputs and log-sum-exps, from a cache that is NaN wherever the stripe has written nothing."""
    cache, qkv = stale_kv_cache(shape, SPARE + 1, kernels.device, kernels.page_order), qkv.to(kernels.device)
    table = [block if not stripe or block % stripe.ways == stripe.number else SPARE for block in range(SPARE)]
    query, key, value = qkv.to(kernels.activation_dtype).split([HEADS * shape.head_dim, *[shape.head_dim] * 2], 1)
    out, lse = query.new_zeros(len(qkv), HEADS * shape.value_dim), qkv.new_full((len(qkv), HEADS), NO_KEYS)
    for start, end in zip([0, *cuts], [*cuts, len(qkv)], strict=True):
        inputs = (x[start:end] for x in (query, key, key[:, : shape.latent] if shape.latent else value, out))
        batch, partial = Batch([([0] * (end - start), start, table)]), stripe and Partial(stripe, lse[start:end])
        kernels.attend_into(*inputs, batch, cache, 0, 0.2, partial=partial, **options)
    return out.float().unflatten(1, (HEADS, -1)), lse


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("block_size", "latent", "options"), [(16, 0, {}), (16, 0, {"window": 9, "softcap": 2.0}), (32, 12, {"window": 70})]
)
def test_the_merged_stripes_equal_the_whole(monkeypatch, backend, block_size, latent, options):
    monkeypatch.setattr(pieces, "DECODE_SPLIT", 16)  # so that a GPU merges splits within a stripe too
    kernels, qkv, cuts = backend(), torch.randn(101, (HEADS + 2) * 16), [1, 41, 100]
    shape = CacheShape(1, 1, 16, block_size, kernels.dtype, latent)
    parts = [attend(kernels, shape, qkv, cuts, Stripe(number, WAYS), **options) for number in range(WAYS)]
    outs, sums = map(torch.stack, zip(*parts, strict=True))
    whole = attend(ReferenceKernels(kernels.device, kernels.dtype), shape, qkv, [], **options)[0]
    assert_close((outs * sums.softmax(0)[..., None]).sum(0), whole, kernels.dtype)


@pytest.mark.parametrize(("level", "dtype"), VARIANTS)
def test_chunking_changes_no_bit_on_the_native_kernels(level, dtype):
    kernels, qkv = native_kernels(level, dtype), torch.randn(101, (HEADS + 2) * 16)
    shape = CacheShape(1, 1, 16, 16, dtype)
    at_once, chunked = (attend(kernels, shape, qkv, cuts, Stripe(1, 2), window=40) for cuts in ([], [3, 17, 18, 77]))
    assert all(map(torch.equal, at_once, chunked))
