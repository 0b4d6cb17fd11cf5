"""The queue of one model's requests that no rank has room for."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from enum import Enum, auto

from router.dispatch.request_state import Flight

OLDEST_EVERY = 4  # each fourth place goes to whoever has waited longest, so that no priority starves


class Offer(Enum):
    GONE = auto()  # placed or ended
    NO_ROOM = auto()  # those behind it wait too, or small requests would starve a large one
    PASS = auto()  # it waits for something other than room


class Waitlist:
    """Requests that were under way come first, then the rest by priority, lowest first, then by arrival."""

    def __init__(self) -> None:
        self._flights: dict[Flight, int] = {}  # oldest first, with their tickets
        self._heap: list[tuple[bool, int, int, Flight]] = []  # may hold void tickets
        self._tickets = itertools.count()
        self._served = 0

    def __len__(self) -> int:
        return len(self._flights)

    def __iter__(self) -> Iterator[Flight]:
        return iter(list(self._flights))

    def add(self, flight: Flight) -> None:
        ticket = self._flights[flight] = next(self._tickets)
        if len(self._heap) > 2 * len(self._flights) + 64:
            self._heap = sorted(entry for entry in self._heap if self._flights.get(entry[3]) == entry[2])
        heapq.heappush(self._heap, (not flight.under_way, flight.request.priority, ticket, flight))

    def discard(self, flight: Flight) -> None:
        self._flights.pop(flight, None)

    def serve(self, offer: Callable[[Flight], Offer]) -> None:
        passed = []
        while self._heap:
            if self._served % OLDEST_EVERY == OLDEST_EVERY - 1 and self._flights:
                if self._try(next(iter(self._flights)), offer) is Offer.NO_ROOM:
                    break
                self._served += -self._served % OLDEST_EVERY
            _, _, ticket, flight = self._heap[0]
            if self._flights.get(flight) == ticket and self._try(flight, offer) is Offer.NO_ROOM:
                break
            entry = heapq.heappop(self._heap)
            if self._flights.get(flight) == ticket:
                passed.append(entry)
        for entry in passed:
            heapq.heappush(self._heap, entry)
        if not self._flights:
            self._served = 0

    def _try(self, flight: Flight, offer: Callable[[Flight], Offer]) -> Offer:
        if (answer := offer(flight)) is Offer.GONE:
            self.discard(flight)
            self._served += 1
        return answer
