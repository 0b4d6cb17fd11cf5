"""A run of steps in which each leg of a rank's batch only gets one more plain token.

A router wakes for each step with cold caches, so a step costs about as much as the code and objects that it touches.
Here it touches little but the sockets. The books are brought up to date later, for many steps at once.
"""

from itertools import pairwise

from adapter.messages import Report
from router.flight import Leg
from router.link import Link
from router.request import Outlet

LONGEST = 128  # steps; only between runs does a stream look at how far its reader is behind


class Express:
    """Each tick settles it, so its flights are little behind. Whoever changes them calls `Link.leave_express`."""

    __slots__ = ("_due", "_last", "_lease", "_legs", "_link", "_outlets", "_quoted", "_sockets", "_steps", "_times")

    def __init__(self, link: Link, legs: list[Leg], outlets: list[Outlet]) -> None:
        self._link, self._legs, self._outlets = link, legs, outlets
        self._lease, self._due = link.lease, link.received + 1
        self._last = link.received + min(LONGEST, *(outlet.room for outlet in outlets))
        self._quoted = outlets[0].quoted.__getitem__
        self._sockets = [(each.transport.is_closing, each.transport.write, each.frame, each.size) for each in outlets]
        self._steps: list[list[int]] = []
        self._times: list[float] = []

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
        if not (report.sent == self._due <= self._last and report.lease == self._lease):
            return False
        texts = [*map(self._quoted, report.again)]
        if len(texts) != len(self._sockets) or not all(texts):
            return False
        for (is_closing, write, frame, size), text in zip(self._sockets, texts):  # noqa: B905
            if not is_closing():
                write(frame % (size + len(text), text))
        self._due += 1
        self._steps.append(report.again)
        self._times.append(now)
        return True

    def settle(self) -> None:
        if not (times := self._times):
            return
        link, timing = self._link, self._legs[0].flight.timing
        link.received, link.heard = self._due - 1, times[-1]
        timing.tokens([times[0] - leg.flight.last_result for leg in self._legs])
        for earlier, later in pairwise(times):
            timing.step(later - earlier, len(self._legs))
        for leg, outlet, ids in zip(self._legs, self._outlets, zip(*self._steps, strict=True), strict=True):
            leg.flight.output += ids
            leg.flight.last_result = times[-1]
            outlet.on_sent(len(ids))
        self._steps, self._times = [], []
