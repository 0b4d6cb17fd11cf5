"""Pages for a sequence that no scheduler manages, as in a warm-up or a start-up check."""

from node.cache.holders import ONE_HOLDER, Holders
from node.cache.layout import CacheLayout
from node.cache.tables import State


class Scratch:
    """Takes the pages from `first` up to `end`, on each stripe of the first replica."""

    def __init__(self, layout: CacheLayout, tokens: int, first: int = 0, holders: Holders = ONE_HOLDER) -> None:
        places = [divmod(block, holders.stripes) for block in range(-(-tokens // layout.block_size))]
        per_table = -(-len(places) // holders.stripes)
        states = first + per_table * len(layout.sections)
        self.end = states + layout.state_pages
        self.tables = [
            [holders.page(stripe, first + section * per_table + at) for at, stripe in places]
            for section in range(len(layout.sections))
        ]
        self._state = [holders.page(0, page) for page in range(states, self.end)]

    def states(self, start: int, end: int) -> list[State]:
        """For a row of these tokens, which updates the recurrent state in place."""
        return [State(position, self._state) for position in (start, end) if position and self._state]
