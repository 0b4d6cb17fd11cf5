"""Keeps one rank running."""

import asyncio
import logging
from collections.abc import Callable

from adapter.clock import AwakeClock
from metrics.node import NodeMetrics
from node.child import Child, describe_exit
from node.settings import StartupError
from node.signals import Boot, Drain, Failed, Progress, Pulse, Ready, Stop, ToEngine

log = logging.getLogger("baton.engine")

BACKOFF_SECONDS = (0, 0.5, 1, 2, 4, 8, 15)  # by the number of failures in a row
STEADY_SECONDS = 10.0  # a rank that has been up for this long has a clean record
FAILING = 5  # failures in a row, at which the node no longer counts as live


class Supervisor:
    def __init__(self, boot: Boot, metrics: NodeMetrics, on_change: Callable[[], None]) -> None:
        self.boot = boot
        self.status = "starting"
        self.up = False
        self.drained_pulses = 0
        self._on_change = on_change
        self._failures = 0
        self._draining = False
        self._child: Child[ToEngine] | None = None
        labels = boot.model_name, boot.seat.role, boot.rank_id
        metrics.up.labels(*labels).set_function(lambda: self.up)
        self._restarts = metrics.restarts.labels(*labels)

    @property
    def name(self) -> str:
        return f"{self.boot.seat.role} rank {self.boot.rank_id}"

    @property
    def failing(self) -> bool:
        return self._failures >= FAILING

    async def start(self) -> None:
        """Returns once the rank is warm. Raises StartupError if it dies first."""
        self._child = child = Child[ToEngine]("node.rank", ToEngine, (self.boot.control_fd, self.boot.handoff_fd))
        child.send(self.boot)
        self._set("starting")
        cause = ""
        while (message := await child.receive()) is not None:
            match message:
                case Progress():
                    self._set(message.doing)
                case Failed():
                    cause = f": {message.cause}"
                case Ready():
                    self.up = True
                    return self._set(message.summary)
        raise StartupError(f"The {self.name} died while starting ({describe_exit(await child.exit_code())}){cause}")

    async def keep(self) -> None:
        """Restarts the rank whenever it dies or sticks, until the node drains."""
        while True:
            cause = await self._watch()
            self.up = False
            self._set("down")
            log.warning("the %s %s", self.name, cause)
            while not self.up:
                await asyncio.sleep(BACKOFF_SECONDS[min(self._failures, len(BACKOFF_SECONDS) - 1)])
                if self._draining:
                    return
                self._failures += 1
                self._restarts.inc()
                try:
                    await self.start()
                except StartupError as error:
                    log.error("%s", error)
            log.info("the %s is back", self.name)
            if self._draining:
                self.drain()

    async def _watch(self) -> str:
        child, clock, heard = self._child, AwakeClock(), 0.0
        assert child is not None
        while (now := clock()) - heard < self.boot.settings.freeze_timeout:
            if now > STEADY_SECONDS:
                self._failures = 0
            try:
                async with asyncio.timeout(0.5):
                    message = await child.receive()
            except TimeoutError:
                continue
            heard = clock()
            if not isinstance(message, Pulse):
                return f"died ({describe_exit(await child.exit_code())})"
            if message.stuck:
                await asyncio.to_thread(child.kill)
                return "was killed, because its step no longer advanced"
            self.drained_pulses = self.drained_pulses + 1 if message.drained else 0
            if self._draining:
                self._on_change()
        await asyncio.to_thread(child.kill)
        return f"was killed, after {self.boot.settings.freeze_timeout:g} s of silence"

    def drain(self) -> None:
        self._draining = True
        if self._child and self.up:
            self._child.send(Drain())

    async def stop(self) -> None:
        if self._child:
            await self._child.stop(Stop() if self.up else None)  # one that is still loading isn't listening
        self.up = False

    def _set(self, status: str) -> None:
        self.status = status
        self._on_change()
