import mmap

import pytest
import torch

from node.cache.kv_cache import CacheShape, KvCache
from node.kernels.batch import Batch
from node.kernels.interface import Norm, Rotary
from node.kernels.reference.backend import ReferenceKernels
from tests.node.kernels.gpu.devices import VARIANTS, assert_close, triton_kernels

TABLES = [[9, 2, 11, 4, 0, 7, 12, 14, 13], [5, 1, 8], [3]]
# (row, start, length). Decode and prefill mix, and the long row's context takes several rounds and splits.
STEPS = [[(1, 0, 19), (2, 0, 1)], [(2, 1, 1), (0, 117, 23), (1, 19, 1)], [(0, 140, 1), (1, 20, 2)]]


def attend(kernels, cache, inputs, rows, window=None, rotary=None):
    batch = Batch(([0] * length, start, TABLES[row]) for row, start, length in rows)
    qkv = torch.cat([inputs[row, start : start + length] for row, start, length in rows])
    width = cache.shape.kv_heads * cache.shape.head_dim
    query, key, value = qkv.split([qkv.shape[1] - 2 * width, width, width], dim=1)
    out = torch.full_like(query, torch.nan)
    kernels.attend_into(query, key, value, out, batch, cache, 1, 0.2, window, rotary)
    return out


def compare(device, dtype, shape, heads, window=None, rotary=None):
    """Runs the steps on both back ends, from caches that are NaN wherever nothing was written."""
    inputs = torch.randn(3, 141, (heads + 2 * shape.kv_heads) * shape.head_dim).to(device, shape.dtype).float()
    ours, reference = triton_kernels(device, dtype), ReferenceKernels(device, shape.dtype)
    caches = [KvCache(shape, 15, device) for _ in range(2)]
    for cache in caches:
        cache.pages.fill_(255)
        attend(reference, cache, inputs, [(0, 0, 117)], window, rotary)
    for rows in STEPS:
        got = attend(ours, caches[0], inputs, rows, window, rotary)
        assert_close(got, attend(reference, caches[1], inputs, rows, window, rotary), shape.dtype)
    return [cache.pages for cache in caches]


@pytest.mark.parametrize(("device", "dtype"), VARIANTS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "window"),
    [(4, 2, 32, 16, None), (1, 1, 10, 48, 70), (7, 1, 48, 32, 1), (4, 1, 128, 16, 20)],
)
def test_attention_and_pages_equal_the_reference(device, dtype, heads, kv_heads, head_dim, block_size, window):
    assert torch.equal(*compare(device, dtype, CacheShape(2, kv_heads, head_dim, block_size, dtype), heads, window))


@pytest.mark.interpreted
def test_the_paired_layout_of_bfloat16_is_read_and_written_as_in_the_reference():
    assert torch.equal(*compare(torch.device("cpu"), torch.float32, CacheShape(2, 1, 40, 32, torch.bfloat16), 1, 40))


@pytest.mark.parametrize(("device", "dtype"), VARIANTS)
@pytest.mark.parametrize("normed", [False, True])
def test_head_norms_and_rotation_equal_the_reference(device, dtype, normed):
    norms = [Norm(torch.rand(12, device=device), eps) for eps in (0.1, 0.2)] if normed else []
    rotary = Rotary(torch.rand(141, 12, device=device), *norms)
    compare(device, dtype, CacheShape(2, 1, 12, 16, dtype), 2, 9, rotary)


@pytest.mark.parametrize(("device", "dtype"), [VARIANTS[1], VARIANTS[-1]])
def test_a_block_beyond_two_billion_elements_is_reached(device, dtype):
    shape = CacheShape(2, 1, 16, 16, dtype)
    far = 2**32 // shape.block_bytes + 5

    def untouched(size):
        return torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)

    cache = KvCache(shape, far + 1, device, untouched if device.type == "cpu" else None)
    x, kernels = torch.randn(3, 1, 16, device=device), triton_kernels(device, dtype)
    kernels.attend(x[:2], x[:2], x[:2], Batch([([0, 0], 0, [far])]), cache, 1, 0.2)
    got = kernels.attend(x[2:], x[2:], x[2:], Batch([([0], 2, [far])]), cache, 1, 0.2)
    assert_close(got[0], (0.2 * x[2] @ x[:, 0].T).softmax(1) @ x[:, 0], dtype)
    assert_close(cache.keys[far, 1, 0, 0, :, 2].flatten().float(), x[2, 0], dtype)


def test_a_batch_that_would_reach_outside_the_cache_is_refused():
    x, cache = torch.zeros(1, 1, 16), KvCache(CacheShape(1, 1, 16, 16, torch.float32), 4)
    with pytest.raises(ValueError, match="cache has 4"):
        triton_kernels("cpu", torch.float32).attend(x, x, x, Batch([([0], 0, [4])]), cache, 0, 0.2)
