import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from node.cache import memory
from node.handoff.pages import Pages

ROWS = np.random.default_rng(0).integers(1, 256, (3, 4096), np.uint8)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_blocks_written_either_way_are_read_back_and_no_others_change(device):
    tensor = torch.zeros(6, 4096, dtype=torch.uint8).to(device)
    pages = Pages(tensor)
    pages.write([4, 1], ROWS[:2])
    for target in pages.targets([3]):
        target[:] = ROWS[2]
    assert np.array_equal(pages.read([4, 1, 3]), ROWS)
    assert not tensor[[0, 2, 5]].any()


@pytest.mark.skipif(sys.platform != "linux", reason="the cache is a memfd only on Linux")
def test_a_committed_block_has_its_memory_and_its_contents():
    size = 4 * 2**20  # so that huge pages would make no difference
    buffer, segment = memory.create(4 * size, "boot")
    pages = Pages(torch.frombuffer(buffer, dtype=torch.uint8).view(4, size))
    buffer[size] = 7
    for block in (1, 3):
        pages.commit(block)
    assert os.fstat(segment.fd).st_blocks * 512 == 2 * size
    assert pages.fresh(range(4)) == [0, 2]
    assert pages.read([1, 3]).sum() == 7
    os.close(segment.fd)


@pytest.mark.gpu
def test_a_copy_does_not_queue_behind_a_step():
    pages = Pages(torch.zeros(6, 4096, dtype=torch.uint8).cuda())

    def there_and_back():
        pages.write([4, 1, 3], ROWS)
        return np.array_equal(pages.read([4, 1, 3]), ROWS)

    with ThreadPoolExecutor(1) as handoff_loop:
        assert handoff_loop.submit(there_and_back).result()  # allocating pinned memory may wait for the GPU, once
        torch.cuda._sleep(5 * 10**9)  # cycles
        step = torch.cuda.current_stream().record_event()
        assert handoff_loop.submit(there_and_back).result()
    assert not step.query()
    step.synchronize()
