"""The time by which leases and time-outs run."""

import time

LONGEST_TICK = 1.0


class AwakeClock:
    """Seconds for which this process has been running.

    Its owner reads it well within `LONGEST_TICK`, so a longer gap means that the process itself was paused. That gap
    is left out: a process that wakes up listens to its peers before it calls them dead.
    """

    def __init__(self) -> None:
        self.reading = [time.monotonic(), 0.0]  # the last: when it was, and what it gave. One list, which C can hold.

    def __call__(self) -> float:
        reading, now = self.reading, time.monotonic()
        reading[1] += min(now - reading[0], LONGEST_TICK)
        reading[0] = now
        return reading[1]
