"""Tells a stuck step from a long one."""

import sys
import threading
import time

from node.settings import RankSettings


class Watchdog:
    """A long step on a CPU keeps using it. A wait for a GPU spins, so there only the step's length can tell."""

    def __init__(self, settings: RankSettings, device: str) -> None:
        self._settings = settings
        watchable = device == "cpu" and sys.platform == "linux"
        self._clock = time.pthread_getcpuclockid(threading.get_ident()) if watchable else None
        self._used = self._busy_at = 0.0

    def stuck(self, step_began: float | None, now: float) -> bool:
        if step_began is None:
            return False
        if self._clock is None or (used := time.clock_gettime(self._clock)) > self._used:
            self._busy_at = now
            self._used = 0.0 if self._clock is None else used
        idle = now - max(self._busy_at, step_began)
        return idle > self._settings.freeze_timeout or now - step_began > self._settings.step_timeout
