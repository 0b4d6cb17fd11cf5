from types import SimpleNamespace

import pytest
from msgspec import structs

from adapter.handoff import Pull
from node.scheduling.task import Phase
from node.text.pulls import next_chunk
from tests.node.rank.test_speeds import IDENTITY


@pytest.mark.parametrize(
    ("inline", "chunk_bytes", "pages"), [(False, 2**30, 512), (False, 0, 2), (True, 0, 2), (True, 2**30, 2)]
)
def test_a_gibibyte_is_one_chunk_only_if_the_receiver_asks_and_no_message_must_hold_it(inline, chunk_bytes, pages):
    cache = SimpleNamespace(pages_per_block=1, resumes_anywhere=True, full_pages=range, edges=lambda pages: [])
    task = SimpleNamespace(id="task", cache=cache, phase=Phase.HOLDING, num_computed=8192)
    pull = Pull("task", "boot", b"", 0, inline, chunk_bytes=chunk_bytes)
    chunk = next_chunk(task, pull, structs.replace(IDENTITY, block_bytes=2**21))
    assert (len(chunk.blocks), chunk.last) == (pages, pages == 512)
