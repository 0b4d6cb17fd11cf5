"""The time by which leases and time-outs run."""

import time

LONGEST_TICK = 1.0


class AwakeClock:
    """Seconds for which this process has been running.

    Its owner reads it well within `LONGEST_TICK`, so a longer gap means that the process itself was paused. That gap
    is left out: a process that wakes up listens to its peers before it calls them dead.
    """

    def __init__(self) -> None:
        self._last_read = time.monotonic()
        self._awake = 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        self._awake += min(now - self._last_read, LONGEST_TICK)
        self._last_read = now
        return self._awake
