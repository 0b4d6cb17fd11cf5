from adapter.hashes import HintState, hint
from node.cache.block_pool import BlockPool

HEAD, TAIL = b"the head's digest", b"the tail's digest"


def compute(pool, *digests):
    """The blocks of a task that found nothing cached."""
    blocks = pool.allocate((), len(digests))
    for block, digest in zip(blocks, digests, strict=True):
        pool.prefix_cache.add(block, digest, hinted=True)
    return blocks


def test_a_running_tasks_prefix_can_be_shared_after_another_copy_of_its_head_is_evicted():
    pool = BlockPool(3)
    short, long = compute(pool, HEAD), compute(pool, HEAD, TAIL)
    pool.free(short)
    assert pool.allocate((), 1) == short
    assert pool.prefix_cache.match([HEAD, TAIL]) == long
    assert pool.prefix_cache.hints() == {hint(HEAD): HintState.HELD, hint(TAIL): HintState.HELD}
    assert pool.allocate(long, 0) == long


def test_one_copy_of_a_prefix_stays_cached_and_routers_hear_of_each_state():
    pool = BlockPool(2)
    first, second = compute(pool, HEAD), compute(pool, HEAD)
    pool.free(first)
    assert pool.prefix_cache.take_hint_changes() == {hint(HEAD): HintState.HELD}
    pool.free(second)
    assert list(pool.prefix_cache.evictable) == second
    assert pool.prefix_cache.take_hint_changes() == {hint(HEAD): HintState.EVICTABLE}
    pool.allocate((), 2)
    assert pool.prefix_cache.take_hint_changes() == {hint(HEAD): HintState.EVICTED}
