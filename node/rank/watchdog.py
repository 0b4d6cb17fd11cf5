"""Tells a hung step from a long one."""

import sys
import threading
import time

from node.settings import RankSettings

OVERRUN = 10  # times its predicted length, after which a step that can't be watched otherwise is hung


class Watchdog:
    """On a CPU, a step that advances keeps using its thread, so a hung one shows as an idle thread.

    That doesn't work for a GPU, whose host thread spins while it waits, nor for a sharded rank, whose lead sleeps while
    its followers work. There a step is hung once it has run far longer than predicted.
    """

    def __init__(self, settings: RankSettings, *, computes_on_this_thread: bool) -> None:
        self._settings = settings
        watchable = computes_on_this_thread and sys.platform == "linux"
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident()) if watchable else None
        self._cpu_seconds = self._busy_at = 0.0

    def is_hung(self, step_began: float | None, predicted_seconds: float | None, now: float) -> bool:
        if step_began is None:
            return False
        elapsed, freeze_timeout = now - step_began, self._settings.freeze_timeout
        if elapsed > self._settings.step_timeout:
            return True
        if self._cpu_clock is None:
            return predicted_seconds is not None and elapsed > freeze_timeout + OVERRUN * predicted_seconds
        if (cpu_seconds := time.clock_gettime(self._cpu_clock)) > self._cpu_seconds:
            self._cpu_seconds, self._busy_at = cpu_seconds, now
        return now - max(self._busy_at, step_began) > freeze_timeout
