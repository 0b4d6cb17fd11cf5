"""How much of a rank's cache a text takes. Ranks and routers work it out alike. docs/cache.md explains the terms."""

from bisect import bisect_right
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct


class Keeps(StrEnum):
    FULL = "full"  # a block for every `block_size` tokens: of keys and values, or of latent vectors
    WINDOW = "window"  # the same, for the last `window` tokens
    STATE = "state"  # a recurrent state, which is one block however long the text is


class CacheGroup(Struct, frozen=True, omit_defaults=True):
    """The layers that keep the same tokens. A cache's first group is always full, even if no layer is in it."""

    keeps: Keeps
    pages: int  # in one block
    window: int = 0
    max_blocks: int | None = None  # that a task needs at once, where there is such a limit

    def blocks_for(self, blocks: int) -> int:
        """What a task needs whose tokens fill this many blocks."""
        if self.max_blocks is None or not blocks:
            return blocks
        return self.max_blocks if self.keeps is Keeps.STATE else min(blocks, self.max_blocks)


FULL_ONLY = (CacheGroup(Keeps.FULL, 1),)  # a page is a block, as in every dense model


def pages_for(groups: Sequence[CacheGroup], blocks: int) -> int:
    return sum(group.blocks_for(blocks) * group.pages for group in groups)


def blocks_within(groups: Sequence[CacheGroup], pages: int, context_blocks: int) -> int:
    """How many blocks of tokens fit in these pages: whole contexts, then the longest text that fits in the rest."""
    contexts, rest = divmod(pages, pages_for(groups, context_blocks))
    longest = bisect_right(range(context_blocks), rest, key=lambda blocks: pages_for(groups, blocks)) - 1
    return contexts * context_blocks + longest
