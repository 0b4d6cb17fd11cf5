"""How a worker's pages relate to those that its rank's peers see."""

from typing import NamedTuple, Self

from adapter.handoff import Cells
from node.text.models.model import Model


class CacheShare(NamedTuple):
    cells: Cells  # what this worker holds of a page
    layout: str  # the name under which the rank pairs
    page_bytes: int  # of all the workers' cells together

    @classmethod
    def of(cls, model: Model) -> Self:
        """Wherever they can, peers see the unsharded cache, so that ranks pair however each is split."""
        own, whole, part = model.cache_layout, model.whole_layout, model.part
        if own.is_grid and whole.is_grid and own.groups == whole.groups:
            shape = whole.sections[0]
            split = own.sections[0].kv_heads < shape.kv_heads
            layers, heads = part.layers(shape.layers), part.kv_heads(shape.kv_heads) if split else range(shape.kv_heads)
            return cls(Cells((layers.start, layers.stop), (heads.start, heads.stop)), whole.name, whole.page_bytes)
        if own.name == whole.name:  # one worker, or several that each hold everything
            return cls(Cells((0, 1), (0, 1)), whole.name, whole.page_bytes)
        tp = part.sharding.tp
        return cls(Cells((0, 1), (part.tp_rank, part.tp_rank + 1)), f"{own.name}-tp{tp}", tp * own.page_bytes)
