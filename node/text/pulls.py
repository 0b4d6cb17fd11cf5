"""Which pages a text handoff moves: what the sender offers next, and where the receiver puts it."""

from adapter.handoff import Chunk, Pull, Tail
from adapter.payload import Payload
from node.scheduling.task import Phase
from node.text.task import TextTask

CHUNK_BYTES = 4 * 2**20  # until the receiver knows its link: small enough that a slow one doesn't seem to have stalled


def next_chunk(task: TextTask, pull: Pull, identity: Payload) -> Chunk | None:
    cache, size, start = task.cache, identity.block_size, pull.start
    most = max(1, max(CHUNK_BYTES, 0 if pull.inline else pull.chunk_bytes) // max(identity.block_bytes, 1))
    done = task.phase is Phase.HOLDING  # until then, the last block is still being written
    ready = (identity.blocks_for(task.num_computed) if done else task.num_computed // size) * cache.pages_per_block
    if start >= ready and not done:
        return None
    if start < ready or cache.resumes_anywhere:
        end = min(ready, start + most)
        tokens = min(task.num_computed, end // cache.pages_per_block * size)
        last = done and end == ready and cache.resumes_anywhere
        pages = cache.full_pages(start, end)
        return Chunk(task.id, start, pages, tokens, last=last, edges=cache.edges(pages))
    pages = cache.tail_pages(task.num_computed)[pull.tail_start :]
    tail, edges = Tail(pull.tail_start, cache.prompt_checkpoint), cache.edges(pages[:most])
    return Chunk(task.id, start, pages[:most], task.num_computed, last=len(pages) <= most, tail=tail, edges=edges)


def destination(task: TextTask, chunk: Chunk, identity: Payload) -> list[int] | None:
    """None if the chunk doesn't fit this task, or would leave a hole in it."""
    cache, count = task.cache, len(chunk.blocks)
    end = chunk.start + (0 if chunk.tail else count)
    needed, own = (identity.blocks_for(n) * cache.pages_per_block for n in (chunk.tokens, task.prefill_length))
    if not needed <= end <= own or chunk.tokens > task.prefill_length:
        return None
    if chunk.last and not task.prefills and chunk.tokens != task.prefill_length:
        return None  # a task that only decodes can't compute what the sender left out
    if chunk.tail is None:
        return None if chunk.last and not cache.resumes_anywhere else cache.full_pages(chunk.start, end)
    if not chunk.tail.start:
        if task.tail_tokens is not None:
            return None
        task.tail_tokens = chunk.tokens
        if not cache.expect_tail(chunk.tail.checkpoint, chunk.tokens, task.admission_tokens):
            return None
    if chunk.tokens != task.tail_tokens:
        return None
    pages = cache.tail_pages(chunk.tokens)[chunk.tail.start :]
    return pages[:count] if count == len(pages) or (count < len(pages) and not chunk.last) else None
