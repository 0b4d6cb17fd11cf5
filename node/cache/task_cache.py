"""All that one task holds of the cache: a table for each group, which move together."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence

from adapter.cache_groups import FULL_ONLY, CacheGroup, Keeps
from adapter.handoff import Edges
from adapter.hashes import PrefixHashes
from adapter.payload import Payload
from adapter.vision import PromptPicture
from node.cache.block import Block, Key
from node.cache.block_pool import BlockPool
from node.cache.tables import State, StateTable, TokenTable

# A chat template may end a prompt with a few tokens that it leaves out of the next turn's, such as an opening <think>.
# The prompt's checkpoint lies before this many.
TEMPLATE_TOKENS = 8
MAX_STATES = 3  # the snapshot that a task resumed from, the one at its checkpoint, and its running state


def window_group(pages: int, window: int, block_size: int, step_tokens: int) -> CacheGroup:
    # A task keeps the window of its last checkpoint or block boundary, beside the tokens of a step.
    return CacheGroup(Keeps.WINDOW, pages, window, -(-(window + step_tokens + TEMPLATE_TOKENS) // block_size) + 2)


def state_group(pages: int) -> CacheGroup:
    return CacheGroup(Keeps.STATE, pages, max_blocks=MAX_STATES)


class TaskCache:
    def __init__(
        self, pool: BlockPool, identity: Payload, tokens: list[int], salt: str, pictures: Sequence[PromptPicture] = ()
    ) -> None:
        """`tokens` is the task's own list, which grows."""
        self._identity, self._tokens, self._block_size = identity, tokens, (size := identity.block_size)
        self._hashes = PrefixHashes(salt, size, pictures)
        self.move_to(pool)

    def move_to(self, pool: BlockPool) -> None:
        """Chooses its replica. It must hold nothing."""
        self._pool, identity, size = pool, self._identity, self._block_size
        groups = list(enumerate(identity.cache_groups or FULL_ONLY))
        attention = [
            TokenTable(group, number, pool, size, identity.hint_stride)
            for number, group in groups
            if group.keeps is not Keeps.STATE
        ]
        self._states = [StateTable(group, number, pool, size) for number, group in groups if group.keeps is Keeps.STATE]
        self._full = attention[0]
        self._moving: list[TokenTable | StateTable] = [*attention[1:], *self._states]
        self._tables = [self._full, *self._moving]
        self.page_tables = [table for each in attention for table in each.page_tables]
        self._restoring: list[Block] = []  # in place of the tables' blocks, while a prefix comes back from a tier
        self.checkpoints: set[int] = set()
        self.prompt_checkpoint = 0  # the one that a handoff carries

    @property
    def pool(self) -> BlockPool:
        return self._pool

    @property
    def digests(self) -> list[bytes]:
        return self._hashes.extend(self._tokens)

    @property
    def resumes_anywhere(self) -> bool:
        return not self._moving

    # Admission.

    def shared_prefix(self, limit: int) -> int:
        """The tokens, up to `limit`, that some earlier text was seen to share with this one."""
        return (
            self._full.longest_hit(self.digests, limit // self._block_size, self._pool.prefix_cache) * self._block_size
        )

    def longest_hit(self, limit: int, have: Container[Key] | None = None) -> int:
        """The last position, up to `limit`, from which every group can resume. By default we `have` what is cached."""
        digests, have = self.digests, self._pool.prefix_cache if have is None else have
        hit, before = self._full.longest_hit(digests, limit // self._block_size, have), None
        while hit != before:
            before = hit
            for table in self._moving:
                hit = table.longest_hit(digests, hit, have)
        return hit * self._block_size

    def admit(self, hit: int, tokens: int, *, pulls: bool = False) -> bool:
        """Holds the cached prefix of `hit` tokens, and room for `tokens` in all: everything, or nothing.

        A task that `pulls` gets its windows and states from another rank, so only its full group uses the hit.
        """
        if not self.fits(hit, tokens, pulls=pulls):
            return False
        hits, cached, wanted = self._admission(hit, tokens, pulls)
        for table, found, at in zip(self._tables, cached, hits, strict=True):
            for block in found:
                self._pool.hold(block)
            table.resume(found, at)
        self._allocate(wanted)
        self.prompt_checkpoint = hit
        return True

    def needed(self, hit: int) -> dict[Key, int]:
        """The blocks that it takes to resume at this position, each with the tokens up to its end."""
        digests, size = self.digests, self._block_size
        tables = enumerate(self._tables)
        return {(number, digests[i]): (i + 1) * size for number, table in tables for i in table.needed(hit // size)}

    def admit_restore(self, hit: int, pages: int) -> dict[Key, Block] | None:
        """Holds what is cached of those blocks, and gives new ones for the others: everything, or nothing.

        It holds at least `pages` in all, so that the task has room to go on afterwards.
        """
        pool, needed = self._pool, self.needed(hit)
        cached = {key: pool.prefix_cache[key] for key in needed if key in pool.prefix_cache}
        sizes = {key: self._tables[key[0]].group.pages for key in needed if key not in cached}
        rest = max(pages - sum(sizes.values()) - sum(len(block.pages) for block in cached.values()), 0)
        rest, stripes = -(-rest // pool.holders.stripes), range(pool.holders.stripes)
        places, taken = {key: self._tables[key[0]].stripe_at(needed[key]) for key in sizes}, [rest] * len(stripes)
        for key, size in sizes.items():
            taken[places[key]] += size
        if not pool.fits(cached.values(), max(taken)):
            return None
        for block in cached.values():
            pool.hold(block)
        new = {key: pool.allocate(size, places[key]) for key, size in sizes.items()}
        self._restoring = [
            *(cached.get(key) or new[key] for key in needed),
            *(pool.allocate(rest, at) for at in stripes),
        ]
        return new

    def fits(self, hit: int, tokens: int, *, pulls: bool = False) -> bool:
        """Whether `admit` would succeed."""
        _, cached, wanted = self._admission(hit, tokens, pulls)
        return self._pool.fits((block for found in cached for block in found), self._pages(wanted))

    def _admission(self, hit: int, tokens: int, pulls: bool) -> tuple[list[int], list[list[Block]], list[int]]:
        """For each table: its hit in blocks, the cached blocks that it would hold, and the number of new ones."""
        digests, blocks = self.digests, -(-tokens // self._block_size)
        hits = [0 if pulls and table is not self._full else hit // self._block_size for table in self._tables]
        cached = [table.cached(digests, at) for table, at in zip(self._tables, hits, strict=True)]
        wanted = [table.wanted(at, blocks) if tokens else 0 for table, at in zip(self._tables, hits, strict=True)]
        return hits, cached, wanted

    def plan_checkpoints(self, hit: int, prompt_length: int, shared: Iterable[int]) -> None:
        """One at the prompt's end, for the conversation's next turn, and one where it parts from other prompts."""
        size = self._block_size
        self.prompt_checkpoint = max((prompt_length - TEMPLATE_TOKENS) // size * size, hit)
        self.checkpoints = {self.prompt_checkpoint}
        parting = max((at for at in shared if hit + size < at < self.prompt_checkpoint), default=None)
        extra = [int(table in self._states) for table in self._tables]
        if parting and self._pool.fits((), self._pages(extra)):
            self._allocate(extra)
            self.checkpoints.add(parting)

    # Steps.

    def grow(self, start: int, end: int) -> bool:
        """Makes room to compute these tokens, if there is any."""
        missing = [table.missing(start, end, self.checkpoints) for table in self._tables]
        if any(missing):
            if not self._pool.fits((), self._pages(missing)):
                return False
            self._allocate(missing)
        return True

    def advance(self, start: int, end: int) -> list[State]:
        """The recurrent states for a row of these tokens."""
        return [state for table in self._states for state in table.advance(start, end, self.checkpoints)]

    def branch(self, start: int, end: int) -> list[State] | None:
        """Room for proposed tokens at the end of a row, and their states. None if the pages can't be spared."""
        if not self.reach(end, beside=sum((end - start) * table.group.pages for table in self._states)):
            return None
        return [state for table in self._states for state in table.branch(start, end)]

    def reach(self, end: int, beside: int = 0) -> bool:
        """Extends the page tables ahead of need, unless that and `beside` pages take over half of those free."""
        missing = [table.missing(end, end, ()) if isinstance(table, TokenTable) else 0 for table in self._tables]
        if beside or any(missing):
            if not self._pool.fits((), 2 * (self._pages(missing) + beside)):
                return False
            self._allocate(missing)
        return True

    def settle(self, position: int) -> None:
        """The proposed tokens from here on were rejected. Their keys and values are overwritten before any read."""
        for table in self._states:
            table.settle(position)

    def commit(self, position: int, *, hands_off: bool = False) -> None:
        """The tokens up to `position` are computed. The last block boundary stays held, since the text may end soon."""
        boundary = position // self._block_size * self._block_size
        keep_from = min(boundary, self.prompt_checkpoint) if hands_off else boundary
        digests = self._hashes.digests if boundary <= len(self._hashes.digests) * self._block_size else self.digests
        for table in self._tables:
            table.commit(digests, position, keep_from, self.checkpoints)

    def release(self) -> None:
        for table in reversed(self._tables):
            table.release()
        while self._restoring:
            self._pool.free(self._restoring.pop())

    def _pages(self, blocks: Sequence[int]) -> int:
        return sum(table.stripe_pages(count) for table, count in zip(self._tables, blocks, strict=True))

    def _allocate(self, blocks: Sequence[int]) -> None:
        for table, count in zip(self._tables, blocks, strict=True):
            for _ in range(count):
                table.add()

    # A handoff moves the full group's pages in order, and then the tail: the pages of the other groups.

    @property
    def pages_per_block(self) -> int:
        return self._full.group.pages

    @property
    def num_cached_pages(self) -> int:
        return self._full.num_cached * self.pages_per_block

    def full_pages(self, start: int, end: int) -> list[int]:
        if start >= end:
            return []
        first, skipped = divmod(start, self.pages_per_block)
        blocks = self._full.between(first, -(-end // self.pages_per_block))
        return _pages_of(blocks)[skipped : skipped + end - start]

    def tail_pages(self, end: int) -> list[int]:
        return _pages_of(block for table in self._moving for block in table.tail(self.prompt_checkpoint, end))

    def edges(self, pages: Sequence[int]) -> Edges:
        """Of consecutive pages from `full_pages` or `tail_pages`."""

        def block_of(page: int) -> list[int]:
            blocks = (block for table in reversed(self._tables) if table.group.pages > 1 for block in table.held())
            return next((block.pages for block in blocks if page in block.pages), [page])

        if not pages:
            return Edges()
        first, last = block_of(pages[0]), block_of(pages[-1])
        return Edges(tuple(first[: first.index(pages[0])]), tuple(last[last.index(pages[-1]) + 1 :]))

    def expect_tail(self, checkpoint: int, end: int, tokens: int) -> bool:
        """On the receiver, which was admitted for `tokens`. False if such a tail can't be this task's."""
        if checkpoint > end or checkpoint % self._block_size:
            return False
        self.prompt_checkpoint, self.checkpoints = checkpoint, {checkpoint}
        return all(table.expect_tail(checkpoint, end, -(-tokens // self._block_size)) for table in self._moving)

    def unwritten_pages(self, tokens: int) -> list[int]:
        """All that a pull of this many tokens may write to."""
        full = self._full.between(self._full.num_cached, -(-tokens // self._block_size))
        return _pages_of([*full, *(block for table in self._moving for block in table.held())])

    # Accounts.

    def held(self) -> list[Block]:
        return [*(block for table in self._tables for block in table.held()), *self._restoring]

    def check_invariants(self, references: Counter[Block], num_scheduled: int) -> None:
        for table in self._tables:
            if isinstance(table, TokenTable):
                assert all(block.key for block in table.between(table.first, table.num_cached)), "a prefix is unshared"
                assert not any(block.key for block in table.between(table.num_cached, table.end)), "cached too early"
                assert num_scheduled <= table.end * self._block_size, "a step writes beyond its task's blocks"
            if (stripes := self._pool.holders.stripes) > 1 and table.group.pages:
                found = list(map(self._pool.stripe_of, table.held()))
                if isinstance(table, TokenTable):
                    assert found == [at % stripes for at in range(table.first, table.end)], "a block is out of turn"
                else:
                    assert len(set(found)) <= 1, "a task's states lie on several stripes"
        assert all(block.key or references[block] == 1 for block in self.held()), "a block being written is shared"


def _pages_of(blocks: Iterable[Block]) -> list[int]:
    return [page for block in blocks for page in block.pages]
