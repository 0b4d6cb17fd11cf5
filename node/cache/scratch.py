"""Pages for a sequence that no scheduler manages, as in a warm-up or a start-up check."""

from node.cache.layout import CacheLayout
from node.cache.tables import State


class Scratch:
    """Takes the pages from `first` up to `end`."""

    def __init__(self, layout: CacheLayout, tokens: int, first: int = 0) -> None:
        blocks = -(-tokens // layout.block_size)
        states = first + blocks * len(layout.sections)
        self.end = states + layout.state_pages
        self.tables = [list(range(first + i * blocks, first + (i + 1) * blocks)) for i in range(len(layout.sections))]
        self._state = list(range(states, self.end))

    def states(self, start: int, end: int) -> list[State]:
        """For a row of these tokens, which updates the recurrent state in place."""
        return [State(position, self._state) for position in (start, end) if position and self._state]
