"""The time by which leases and time-outs run."""

import time

LONGEST_TICK = 1.0


class AwakeClock:
    """Seconds for which this process has been running.

    Its owner reads it several times a second, so a longer gap means that the process itself was paused. That gap is
    left out: a process that wakes up listens to its peers before it calls them dead.
    """

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._now = 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        self._now += min(now - self._read_at, LONGEST_TICK)
        self._read_at = now
        return self._now
