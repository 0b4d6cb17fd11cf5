"""The queue of one model's requests that no rank has room for."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from enum import Enum, auto

from router.dispatch.request_state import RequestState

OLDEST_EVERY = 4  # every fourth request served is the one that has waited longest, so no priority starves


class Placement(Enum):
    """What came of trying to place a request."""

    GONE = auto()  # placed or ended
    NO_ROOM = auto()  # the requests behind it wait too, or small requests would starve a large one
    PASS = auto()  # it waits for something other than room, so others may pass it


class RequestQueue:
    """Requests that were under way come first, then the rest by priority, lowest first, then by arrival."""

    def __init__(self) -> None:
        self._states: dict[RequestState, int] = {}  # oldest first, each with the ticket of its heap entry
        self._heap: list[tuple[bool, int, int, RequestState]] = []  # also holds stale entries
        self._tickets = itertools.count()
        self._served = 0

    def __len__(self) -> int:
        return len(self._states)

    def __iter__(self) -> Iterator[RequestState]:
        return iter(list(self._states))

    def add(self, state: RequestState) -> None:
        ticket = self._states[state] = next(self._tickets)
        if len(self._heap) > 2 * len(self._states) + 64:
            self._heap = sorted(entry for entry in self._heap if self._states.get(entry[3]) == entry[2])
        heapq.heappush(self._heap, (not state.under_way, state.request.priority, ticket, state))

    def discard(self, state: RequestState) -> None:
        self._states.pop(state, None)

    def serve(self, place: Callable[[RequestState], Placement]) -> None:
        """Calls `place` for each request in order, until one finds no room."""
        passed = []
        while self._heap:
            if self._served % OLDEST_EVERY == OLDEST_EVERY - 1 and self._states:
                if self._try(next(iter(self._states)), place) is Placement.NO_ROOM:
                    break
                self._served += -self._served % OLDEST_EVERY
            _, _, ticket, state = self._heap[0]
            if self._states.get(state) == ticket and self._try(state, place) is Placement.NO_ROOM:
                break
            entry = heapq.heappop(self._heap)
            if self._states.get(state) == ticket:
                passed.append(entry)
        for entry in passed:
            heapq.heappush(self._heap, entry)
        if not self._states:
            self._served = 0

    def _try(self, state: RequestState, place: Callable[[RequestState], Placement]) -> Placement:
        if (answer := place(state)) is Placement.GONE:
            self.discard(state)
            self._served += 1
        return answer
