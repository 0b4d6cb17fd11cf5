"""Sorts a model's layers into cache groups, and packs every group into pages of one size."""

import copy
import hashlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from msgspec import Struct, structs
from torch import Tensor

from adapter.cache_groups import FULL_ONLY, CacheGroup, Keeps
from adapter.handoff import Cells
from node.cache.kv_cache import FP8, CacheShape, KvCache, PageOrder
from node.cache.state_cache import StateCache, StateShape
from node.cache.task_cache import state_group, window_group
from node.settings import ModelSettings

TOLERATED_WASTE = 1.1  # a group may take this much more than it needs, for the sake of fewer and larger pages
STATE_PAGE_BYTES = 2**20  # the most, in a model with no attention
_ALIGNMENT = 64  # of a page, in bytes


class KvShape(Struct, frozen=True):
    """What one attention layer keeps of a token."""

    kv_heads: int
    head_dim: int
    window: int = 0
    latent: int = 0  # see `CacheShape`


Need = KvShape | StateShape
# A worker's share of a need, in order: KV heads, or a state's columns, which are numbered on from head to head.
Held = Sequence[range]


class CacheLayout:
    """Attention layers that share a page are a *section*. A group's block has one page for each of its sections.

    The constructor gives the unsharded layout, and `share` a worker's.
    """

    def __init__(
        self,
        needs: Sequence[Need],
        dtype: torch.dtype,
        settings: ModelSettings,
        context_length: int,
        order: PageOrder = "tiled",
    ) -> None:
        self.block_size, self.order = settings.block_size, order
        dtype = FP8 if settings.kv_cache_dtype == "fp8" else dtype
        context_length = min(settings.max_model_len or context_length, context_length)
        self.states = {index: need for index, need in enumerate(needs) if isinstance(need, StateShape)}
        # By window, then by the shape of one layer's block: the indices of the needs.
        self._kinds: dict[int, dict[CacheShape, list[int]]] = {0: {}}
        for index, need in enumerate(needs):
            if isinstance(need, KvShape):
                window = need.window if need.window < context_length and settings.window_cache == "window" else 0
                shape = CacheShape(1, need.kv_heads, need.head_dim, self.block_size, dtype, need.latent)
                self._kinds.setdefault(window, {}).setdefault(shape, []).append(index)
        self.whole = self
        self.held: dict[int, Held] = {
            index: (range(need.kv_heads if isinstance(need, KvShape) else need.heads * need.columns),)
            for index, need in enumerate(needs)
        }
        self.page_bytes = self._choose_page_bytes()
        self.state_pages = self._place_states(self.page_bytes)[1]
        groups = [
            window_group(pages, window, self.block_size, settings.max_batch_tokens)
            if window
            else CacheGroup(Keeps.FULL, pages)
            for window, pages in self._attention_pages(self.page_bytes).items()
        ]
        self.groups = (*groups, *[state_group(self.state_pages)] * bool(self.states))
        self._arrange()

    def share(self, held: Mapping[int, Held]) -> "CacheLayout":
        """The layout of a worker that holds this much of each need, and nothing of the others.

        Its blocks have as many pages as the unsharded ones, so that all ranks count pages alike. Its pages are smaller.
        """
        own = copy.copy(self)
        own.held = {index: tuple(filter(None, ranges)) for index, ranges in sorted(held.items()) if any(ranges)}
        if own.held == self.held:
            return self
        counts = {index: sum(map(len, ranges)) for index, ranges in own.held.items()}
        own.states = {
            index: structs.replace(state, heads=-(-counts[index] // state.columns))
            for index, state in self.states.items()
            if index in counts
        }
        own._kinds = {window: {} for window in self._kinds}
        for window, kinds in self._kinds.items():
            for shape, indices in kinds.items():
                for index in filter(counts.__contains__, indices):
                    own._kinds[window].setdefault(structs.replace(shape, kv_heads=counts[index]), []).append(index)
        if cells := own.cells:
            own.page_bytes = cells.count * self.sections[0].cell_bytes
        else:
            sizes = range(own._least_page_bytes(), self.page_bytes, _ALIGNMENT)
            own.page_bytes = sizes.start + _ALIGNMENT * bisect_left(sizes, True, key=own._fits)
        own._arrange()
        return own

    @property
    def cells(self) -> Cells | None:
        """The rectangle that it holds of every unsharded page, if its share is so simple. Older ranks know no other."""
        whole, shares = self.whole, set(map(tuple, self.held.values()))
        if not whole.is_grid:
            return Cells((0, 1), (0, 1)) if self is whole else None
        if len(shares) != 1 or len(ranges := shares.pop()) > 1:
            return None
        heads = ranges[0].start, ranges[0].stop
        if len(self.held) == len(whole.held):
            return Cells((0, whole.sections[0].layers), heads)
        first, end = min(self.held), max(self.held) + 1
        return Cells((first, end), heads) if len(whole.sections) == 1 and len(self.held) == end - first else None

    def _arrange(self) -> None:
        self.sections: list[CacheShape] = []
        self.slots: dict[int, tuple[int, int]] = {}  # for an attention layer: its section, and its layer in there
        for group, kinds in zip(self.groups, self._kinds.values(), strict=False):
            end = len(self.sections) + group.pages
            for shape, indices in kinds.items():
                layers = self.page_bytes // shape.block_bytes
                self.slots |= {index: (len(self.sections) + i // layers, i % layers) for i, index in enumerate(indices)}
                self.sections += [structs.replace(shape, layers=layers)] * -(-len(indices) // layers)
            # A worker may have nothing to put in a block's last pages.
            self.sections += [structs.replace(s, layers=0) for s in self.whole.sections[len(self.sections) : end]]
        self.places = self._place_states(self.page_bytes)[0]

    @property
    def name(self) -> str:
        """Two ranks may swap pages if and only if these are equal. The copy converts between their orders."""
        if self.groups == FULL_ONLY:
            return self.sections[0].layout
        groups = "-".join(f"{group.keeps}{group.window or ''}x{group.pages}" for group in self.groups if group.pages)
        details = repr(([shape.layout for shape in self.sections], self.slots, self.states, self.places))
        return f"{groups}-b{self.block_size}-{hashlib.sha256(details.encode()).hexdigest()[:8]}"

    @property
    def is_grid(self) -> bool:
        """Whether every page is the same grid of layers and KV heads, which a handoff can slice in any way."""
        return not self.states and len(set(self.sections)) == 1

    def _choose_page_bytes(self) -> int:
        layers = [(shape.block_bytes, len(each)) for kinds in self._kinds.values() for shape, each in kinds.items()]
        least = self._least_page_bytes()
        if len(layers) == 1 and not self.states:
            return layers[0][0] * layers[0][1]
        sizes = {size * count for size, most in layers for count in range(1, most + 1)}
        sizes = sizes or {least << doublings for doublings in range((STATE_PAGE_BYTES // least).bit_length())}
        waste = {size: self._waste(size) for size in {least, *sizes} if size >= least}
        return max(size for size in waste if waste[size] <= max(min(waste.values()), TOLERATED_WASTE))

    def _least_page_bytes(self) -> int:
        layers = [shape.block_bytes for kinds in self._kinds.values() for shape in kinds]
        return max([*layers, *(state.head_bytes for state in self.states.values())], default=_ALIGNMENT)

    def _attention_pages(self, page_bytes: int) -> dict[int, int]:
        """By window, the pages that a block needs if they have this size."""
        return {
            window: sum(-(-len(indices) // (page_bytes // shape.block_bytes)) for shape, indices in kinds.items())
            for window, kinds in self._kinds.items()
        }

    def _fits(self, page_bytes: int) -> bool:
        needed = [*self._attention_pages(page_bytes).values(), self._place_states(page_bytes)[1]]
        return all(pages <= group.pages for pages, group in zip(needed, self.groups, strict=False))

    def _waste(self, page_bytes: int) -> float:
        """What the worst group takes with pages of this size, over what it needs."""
        taken = [*self._attention_pages(page_bytes).values(), self._place_states(page_bytes)[1]]
        needed = [sum(len(each) * shape.block_bytes for shape, each in kinds.items()) for kinds in self._kinds.values()]
        needed.append(sum(state.heads * state.head_bytes for state in self.states.values()))
        return max(pages * page_bytes / size for pages, size in zip(taken, needed, strict=True) if size)

    def _place_states(self, page_bytes: int) -> tuple[dict[int, list[tuple[int, int]]], int]:
        """Each head's page and offset, and the pages in all. The largest heads go first, since they pack worst."""
        places, page, offset = defaultdict(list), -1, page_bytes
        for index, state in sorted(self.states.items(), key=lambda item: -item[1].head_bytes):
            for _ in range(state.heads):
                if offset + state.head_bytes > page_bytes:
                    page, offset = page + 1, 0
                places[index].append((page, offset))
                offset += state.head_bytes
        return dict(places), page + 1


class Cache:
    """The pages themselves, one after another, and each layer's view of them.

    Kernels see one page more, the spare, which no request ever holds. Rows that only pad a batch write there.
    """

    def __init__(
        self,
        layout: CacheLayout,
        pages: int,
        device: str | torch.device = "cpu",
        allocate: Callable[[int], Tensor] | None = None,
    ) -> None:
        nbytes = (pages + 1) * layout.page_bytes
        memory = allocate(nbytes) if allocate else torch.empty(nbytes, dtype=torch.uint8, device=device)
        every = memory[:nbytes].view(pages + 1, layout.page_bytes)
        self.layout, self.device = layout, torch.device(device)
        self.pages, self.spare = every[:pages], pages
        self.sections = [KvCache(shape, every, layout.order, number) for number, shape in enumerate(layout.sections)]
        self.states = {
            index: StateCache(shape, every, layout.places[index], layout.state_pages)
            for index, shape in layout.states.items()
        }
