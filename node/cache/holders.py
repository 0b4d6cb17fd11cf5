"""Which workers hold a page, in a rank that spreads its pages by --dp-attention and --cp.

A *replica* has requests and a prefix cache of its own. Its blocks are dealt out to its *stripes*: block i of a sequence
lies on stripe i % stripes, and a recurrent state lies whole on any one. A *holder* is one stripe of one replica.
The rank numbers its pages across all holders, so a page's number says where it is.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from adapter.cache_groups import CacheGroup, Keeps
from node.settings import Sharding


class Holders(NamedTuple):
    replicas: int = 1
    stripes: int = 1

    @classmethod
    def of(cls, sharding: Sharding) -> Self:
        return cls(sharding.dp_attention, sharding.cp)

    @property
    def total(self) -> int:
        return self.replicas * self.stripes

    def page(self, holder: int, local: int) -> int:
        """The rank's number for a page that its holder knows as `local`."""
        return local * self.total + holder

    def holder(self, page: int) -> int:
        return page % self.total

    def local(self, page: int) -> int:
        return page // self.total

    def replica(self, page: int) -> int:
        return self.holder(page) // self.stripes

    def stripe(self, page: int) -> int:
        return page % self.stripes

    def room(self, free: int, groups: Sequence[CacheGroup]) -> int:
        """The pages that one text is sure to get of a replica whose fullest stripe has this many `free`.

        A text's share of a stripe is rounded up twice, for the blocks that it has and for those that it adds.
        """
        uneven = sum(group.pages * (group.blocks_for(1) if group.keeps is Keeps.STATE else 2) for group in groups)
        return max(self.stripes * free - (self.stripes - 1) * uneven, 0)


ONE_HOLDER = Holders()
