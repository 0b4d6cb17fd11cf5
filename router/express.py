"""A run of steps in which each leg of a rank's batch only gets one more plain token.

A router wakes for each step with cold caches, so a step costs about as much as the code and objects that it touches.
Here it touches little but the sockets. The books are brought up to date later, for many steps at once.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

from msgspec import structs

from adapter.clock import LONGEST_TICK, AwakeClock
from adapter.messages import Reply, Report
from adapter.wire import encode
from router.flight import Leg
from router.link import Link
from router.request import Outlet

try:
    from router._express import take

    WITHOUT_C = None
except ImportError as error:
    WITHOUT_C = str(error)

Socket = tuple[Callable[[], bool], Callable[[], int], Callable[[bytes], None], int, bytes, bytes]

LONGEST = 128  # steps; only between runs does a stream look at how far its reader is behind


class Express:
    """Each tick settles it, so its flights are little behind. Whoever changes them calls `Link.leave_express`."""

    def __init__(self, link: Link, legs: list[Leg], outlets: list[Outlet]) -> None:
        self._link, self._legs, self._outlets = link, legs, outlets
        self._lease, self._first = link.lease, link.received + 1
        self._last = link.received + min(LONGEST, *(outlet.room for outlet in outlets))
        self._sockets: list[Socket] = []
        self._steps: list[list[int]] = []
        self._times: list[float] = []  # of the last steps, which are not in the books yet

    @classmethod
    def of(cls, link: Link) -> "Express | None":
        """For the rank's batch, if all of it can go this way."""
        legs, outlets = [], []
        for name, position in link.batch():
            leg = link.legs.get(name)
            if not (leg and len(leg.flight.output) == position < leg.routine):
                return None
            if not (outlet := leg.flight.request.outlet()):
                return None
            legs.append(leg)
            outlets.append(outlet)
        if not outlets or any(outlet.quoted is not outlets[0].quoted for outlet in outlets):
            return None
        return cls(link, legs, outlets)

    def take(self, report: Report, now: float) -> bool:
        """Sends all of the step's tokens, or none."""
        if not (report.sent == self._first + len(self._steps) <= self._last and report.lease == self._lease):
            return False
        quoted = self._outlets[0].quoted
        texts = [quoted[id] if 0 <= id < len(quoted) else b"" for id in report.again]
        if len(texts) != len(self._outlets) or not all(texts):
            return False
        for outlet, text in zip(self._outlets, texts, strict=True):
            if not outlet.transport.is_closing():
                event = outlet.head + text + outlet.tail
                outlet.transport.write(b"%x\r\n%b\r\n" % (len(event), event))
        self._steps.append(report.again)
        self._times.append(now)
        return True

    def in_c(self, taken: Report, clock: AwakeClock) -> Callable[[bytes], bool] | None:
        """`take`, for the frames that differ from this report's only in its number and its ids."""
        if WITHOUT_C:
            return None
        self._sockets[:] = _sockets(self._outlets)
        blank = encode(Reply(None, report=structs.replace(taken, sent=0, again=[0] * len(taken.again))))
        before_sent, _, before_ids = blank[: -len(taken.again)].partition(b"\0")
        run = self._first, self._last, self._outlets[0].quoted, self._sockets, self._steps, self._times
        return partial(take, before_sent, before_ids, *run, clock.reading, LONGEST_TICK)

    def settle(self) -> None:
        if not (times := self._times):
            return
        link, timing, steps = self._link, self._legs[0].flight.timing, self._steps[-len(times) :]
        link.received, link.heard = self._first + len(self._steps) - 1, times[-1]
        timing.tokens([times[0] - leg.flight.last_result for leg in self._legs])
        for earlier, later in pairwise(times):
            timing.step(later - earlier, len(self._legs))
        for leg, outlet, ids in zip(self._legs, self._outlets, zip(*steps, strict=True), strict=True):
            leg.flight.output += ids
            leg.flight.last_result = times[-1]
            outlet.on_sent(len(ids))
        times.clear()

    def close(self) -> None:
        self.settle()
        self._sockets.clear()  # so that C takes no more


def _sockets(outlets: list[Outlet]) -> Iterator[Socket]:
    """Each descriptor is given once: a second write to it could overtake what is left of the first."""
    seen = set()
    for outlet in outlets:
        transport = outlet.transport
        fd = -1 if transport in seen or transport.is_closing() else transport.get_extra_info("socket").fileno()
        seen.add(transport)
        yield transport.is_closing, transport.get_write_buffer_size, transport.write, fd, outlet.head, outlet.tail
