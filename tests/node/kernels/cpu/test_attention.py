import pytest
import torch

from node.cache.kv_cache import CacheShape, KvCache
from node.kernels.batch import Batch
from node.kernels.cpu.library import Level
from node.kernels.interface import Norm, Rotary
from node.kernels.reference.backend import ReferenceKernels
from tests.node.kernels.backends import VARIANTS, native_kernels

CPU = torch.device("cpu")
TABLES = [[9, 2, 11, 4, 0, 7], [5, 1, 8], [3]]
LENGTHS = [83, 37, 2]
SCALE = 0.2


def stale_cache(kv_heads, head_dim, dtype, block_size=16):
    cache = KvCache(CacheShape(2, kv_heads, head_dim, block_size, dtype), 12)
    cache.pages.fill_(255)  # NaN in every dtype
    return cache


def sequences(heads, kv_heads, head_dim, dtype):
    return [[torch.randn(n, h, head_dim).to(dtype).float() for h in (heads, kv_heads, kv_heads)] for n in LENGTHS]


def by_definition(query, key, value, window):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    behind = torch.arange(len(query))[:, None] - torch.arange(len(query))
    scores = torch.einsum("qhd,khd->hqk", query, key) * SCALE
    scores = scores.masked_fill((behind < 0) | (behind >= (window or len(query))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


def in_steps(backends, cache, inputs, cuts, window=None):
    """Feed all the sequences together, cut at these positions, with the back ends taking turns."""
    outputs = [[] for _ in inputs]
    for step, (start, end) in enumerate(zip([0, *cuts], [*cuts, max(LENGTHS)], strict=True)):
        rows = [row for row, length in enumerate(LENGTHS) if length > start]
        counts = [min(end, LENGTHS[row]) - start for row in rows]
        batch = Batch(([0] * count, start, TABLES[row]) for row, count in zip(rows, counts, strict=True))
        qkv = [torch.cat([inputs[row][i][start:end] for row in rows]) for i in range(3)]
        attended = backends[step % len(backends)].attend(*qkv, batch, cache, 1, SCALE, window)
        for row, part in zip(rows, attended.split(counts), strict=True):
            outputs[row].append(part)
    return torch.cat([part for parts in outputs for part in parts])


@pytest.mark.parametrize(("level", "dtype"), [*VARIANTS, (None, torch.float32), (None, torch.bfloat16)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "window"),
    [(6, 2, 32, 16, None), (2, 2, 10, 48, 20), (14, 1, 48, 32, 1)],
)
def test_attention_over_scattered_stale_pages_is_right(level, dtype, heads, kv_heads, head_dim, block_size, window):
    kernels = native_kernels(level, dtype) if level else ReferenceKernels(CPU, dtype)
    inputs, cache = sequences(heads, kv_heads, head_dim, dtype), stale_cache(kv_heads, head_dim, dtype, block_size)
    got = in_steps([kernels], cache, inputs, [1, 2, 19, 32, 33, 82], window)
    expected = torch.cat([by_definition(*qkv, window) for qkv in inputs])
    rounds = dtype == torch.bfloat16 and level in (None, Level.AVX512_BF16)
    torch.testing.assert_close(got, expected, atol=2e-2 if rounds else 1e-5, rtol=0)
    assert (cache.pages[[6, 10]] == 255).all()


@pytest.mark.parametrize(("level", "dtype"), VARIANTS)
@pytest.mark.parametrize("window", [None, 23])
def test_chunking_does_not_change_a_bit(level, dtype, window):
    kernels, inputs = native_kernels(level, dtype), sequences(10, 2, 24, dtype)
    whole, cut, single = (
        in_steps([kernels], stale_cache(2, 24, dtype), inputs, cuts, window) for cuts in ([], [7, 50], range(1, 83))
    )
    assert torch.equal(whole, cut)
    assert torch.equal(whole, single)


@pytest.mark.parametrize(("level", "dtype"), VARIANTS)
def test_reference_and_native_kernels_write_the_same_bytes(level, dtype):
    native, reference = native_kernels(level, dtype), ReferenceKernels(CPU, dtype)
    inputs = sequences(4, 2, 24, torch.float32)
    mixed, pure = stale_cache(2, 24, dtype, 32), stale_cache(2, 24, dtype, 32)
    in_steps([native, reference], mixed, inputs, [21, 34])
    in_steps([reference], pure, inputs, [])
    assert torch.equal(mixed.pages, pure.pages)


@pytest.mark.parametrize("level", [Level.AVX2, Level.AVX512])
@pytest.mark.parametrize("head_dim", [12, 44])
def test_head_norms_and_rotation_equal_the_reference(level, head_dim):
    rotary = Rotary(torch.randn(20, head_dim), Norm(torch.rand(head_dim), 0.1), Norm(torch.rand(head_dim), 0.2))
    qkv = torch.randn(20, 8 * head_dim).split([4 * head_dim, 2 * head_dim, 2 * head_dim], dim=1)
    batch, outs = Batch([([0] * 20, 0, [3, 1])]), torch.empty(2, 20, 4 * head_dim)
    backends = native_kernels(level, torch.float32), ReferenceKernels(CPU, torch.float32)
    for kernels, out in zip(backends, outs, strict=True):
        kernels.attend_into(*qkv, out, batch, stale_cache(2, head_dim, torch.float32), 0, SCALE, rotary=rotary)
    torch.testing.assert_close(outs[0], outs[1])


@pytest.mark.parametrize(
    ("table", "layer", "complaint"),
    [([0], 0, "needs 2 blocks"), ([0, 12], 0, "cache has 12"), ([-1, 0], 0, "cache has 12"), ([0, 1], 2, "Layer 2")],
)
def test_a_batch_that_would_reach_outside_the_cache_is_refused(table, layer, complaint):
    x, kernels = torch.zeros(17, 1, 16), native_kernels(Level.AVX2, torch.float32)
    with pytest.raises(ValueError, match=complaint):
        kernels.attend(x, x, x, Batch([([0] * 17, 0, table)]), stale_cache(1, 16, torch.float32), layer, SCALE)


def test_a_cache_leaves_its_memory_untouched():
    shape = CacheShape(2, 3, 16, 16, torch.bfloat16)
    memory = torch.full((5 * shape.block_bytes,), 7, dtype=torch.uint8)
    cache = KvCache(shape, 5, "cpu", lambda nbytes: memory[:nbytes])
    assert cache.pages.data_ptr() == memory.data_ptr()
    assert (memory == 7).all()


def test_a_position_beyond_the_rotary_table_is_refused():
    x, kernels, batch = torch.zeros(1, 16), native_kernels(Level.AVX2, torch.float32), Batch([([0], 4, [0])])
    with pytest.raises(IndexError, match="rotary table"):
        kernels.attend_into(x, x, x, x, batch, stale_cache(1, 16, x.dtype), 0, SCALE, rotary=Rotary(torch.ones(4, 16)))
