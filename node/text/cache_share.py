"""How a worker's pages relate to those that its rank's peers see."""

from typing import NamedTuple, Self

from adapter.handoff import Cells
from node.text.models.model import Model


class CacheShare(NamedTuple):
    cells: Cells | None  # what this worker holds of a page, if that is a rectangle. Else see `node.cache.share`.
    layout: str  # the name under which the rank pairs
    page_bytes: int  # of all the workers' cells together

    @classmethod
    def of(cls, model: Model) -> Self:
        """Peers see the unsharded cache, so that ranks pair however each is split."""
        own, whole, part = model.cache_layout, model.whole_layout, model.part
        if own.whole is whole:
            return cls(own.cells, whole.name, whole.page_bytes)
        tp = part.sharding.tp  # under --shard-layout own
        return cls(Cells((0, 1), (part.tp_rank, part.tp_rank + 1)), f"{own.name}-tp{tp}", tp * own.page_bytes)
