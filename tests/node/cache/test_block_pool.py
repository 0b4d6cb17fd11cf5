import pytest

from adapter.hashes import HintState, hint
from node.cache.block_pool import BlockPool

HEAD, TAIL = b"the head's digest", b"the tail's digest"


def compute(pool, *digests, pages=1):
    """The blocks of a task that found nothing cached."""
    blocks = [pool.allocate(pages) for _ in digests]
    for block, digest in zip(blocks, digests, strict=True):
        pool.prefix_cache.add(block, (0, digest), 64, hinted=True)
    return blocks


def test_a_running_tasks_prefix_can_be_shared_after_another_copy_of_its_head_is_evicted():
    pool = BlockPool(3)
    [short], long = compute(pool, HEAD), compute(pool, HEAD, TAIL)
    pool.free(short)
    assert pool.allocate(1).pages == short.pages
    assert [pool.prefix_cache[0, digest] for digest in (HEAD, TAIL)] == long
    assert pool.prefix_cache.hints() == {hint(HEAD): HintState.HELD, hint(TAIL): HintState.HELD}
    assert pool.fits(long, 0)


def test_one_copy_of_a_prefix_stays_cached_and_routers_hear_of_each_state():
    pool = BlockPool(2)
    [first], [second] = compute(pool, HEAD), compute(pool, HEAD)
    pool.free(first)
    assert pool.prefix_cache.take_hint_changes() == {hint(HEAD): HintState.HELD}
    pool.free(second)
    assert list(pool.prefix_cache.evictable) == [second]
    assert pool.prefix_cache.take_hint_changes() == {hint(HEAD): HintState.EVICTABLE}
    pool.allocate(2)
    assert pool.prefix_cache.take_hint_changes() == {hint(HEAD): HintState.EVICTED}


def test_the_pages_of_an_evicted_block_serve_blocks_of_any_size():
    pool = BlockPool(6)
    [large], [small] = compute(pool, HEAD, pages=5), compute(pool, TAIL)
    pool.free(large)
    pool.free(small)
    assert sorted(page for size in (2, 3) for page in pool.allocate(size).pages) == large.pages
    assert list(pool.prefix_cache.evictable) == [small]
    with pytest.raises(RuntimeError, match="only 1 are free"):
        pool.allocate(2)
