import os
import sys
from types import SimpleNamespace

import pytest

from node.handoff.cache_memory import CacheMemory
from node.settings import ModelSettings


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux about a memfd")
@pytest.mark.parametrize("commit", [False, True])
def test_a_cache_takes_its_memory_at_once_only_if_asked(commit):
    settings = SimpleNamespace(model=ModelSettings(commit_cache=commit), transport="auto")
    memory = CacheMemory(SimpleNamespace(spec=SimpleNamespace(device="cpu"), settings=settings, boot_id="boot"))
    pages = memory.allocate(4 * 2**20)
    assert os.fstat(memory._segment.fd).st_blocks * 512 == commit * len(pages)
