"""The queue of one model's requests that no rank has room for."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from enum import Enum, auto

from router.dispatch.request_state import RequestState

OLDEST_EVERY = 4  # each fourth place goes to whoever has waited longest, so that no priority starves


class Offer(Enum):
    GONE = auto()  # placed or ended
    NO_ROOM = auto()  # those behind it wait too, or small requests would starve a large one
    PASS = auto()  # it waits for something other than room


class RequestQueue:
    """Requests that were under way come first, then the rest by priority, lowest first, then by arrival."""

    def __init__(self) -> None:
        self._states: dict[RequestState, int] = {}  # oldest first, with their tickets
        self._heap: list[tuple[bool, int, int, RequestState]] = []  # may hold void tickets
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

    def serve(self, offer: Callable[[RequestState], Offer]) -> None:
        passed = []
        while self._heap:
            if self._served % OLDEST_EVERY == OLDEST_EVERY - 1 and self._states:
                if self._try(next(iter(self._states)), offer) is Offer.NO_ROOM:
                    break
                self._served += -self._served % OLDEST_EVERY
            _, _, ticket, state = self._heap[0]
            if self._states.get(state) == ticket and self._try(state, offer) is Offer.NO_ROOM:
                break
            entry = heapq.heappop(self._heap)
            if self._states.get(state) == ticket:
                passed.append(entry)
        for entry in passed:
            heapq.heappush(self._heap, entry)
        if not self._states:
            self._served = 0

    def _try(self, state: RequestState, offer: Callable[[RequestState], Offer]) -> Offer:
        if (answer := offer(state)) is Offer.GONE:
            self.discard(state)
            self._served += 1
        return answer
