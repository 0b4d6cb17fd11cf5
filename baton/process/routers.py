"""Runs router processes on one listening socket: it restarts them, and relays what they ask of each other."""

import asyncio
import logging
import socket
from contextlib import suppress

from baton.process.messages import RouterBoot
from metrics.exposition import add
from node.logs import LogSettings
from node.process.child import Child, describe_exit
from node.process.messages import Ready, Stop
from node.settings import StartupError
from router.settings import RouterSettings
from router.workers import Answer, Ask, Line, Share

log = logging.getLogger("baton.router")

ANSWER_SECONDS = 1.0
RESTART_SECONDS = 0.5


class Routers:
    """It holds the listener, so a connection waits while a worker restarts. Call `stop` in any case."""

    def __init__(self, settings: RouterSettings, logs: LogSettings, listener: socket.socket) -> None:
        self._settings, self._logs, self._listener = settings, logs, listener
        self._children: dict[int, Child[Ready]] = {}
        self._lines: set[Line] = set()  # of the workers that have spoken
        self._tasks: set[asyncio.Task[None]] = set()
        # Every scrape is answered from these, and a dead worker's counts move over, so no total ever goes back.
        self._pages: dict[Line, str] = {}
        self._retired = ""

    def start(self, *, await_ranks: bool) -> None:
        for number in range(self._settings.workers):
            self._spawn(number, await_ranks)

    def _spawn(self, number: int, await_ranks: bool) -> None:
        listener = self._listener.fileno()
        if self._settings.workers == 1:
            child = Child[Ready]("baton.commands.router", Ready, [listener])
            child.send(RouterBoot(self._settings, self._logs, listener, await_ranks))
        else:
            ours, theirs = socket.socketpair()
            with theirs:
                child = Child[Ready]("baton.commands.router", Ready, [listener, theirs.fileno()])
                child.send(RouterBoot(self._settings, self._logs, listener, await_ranks, number, theirs.fileno()))
            self._hold(asyncio.create_task(self._relay(ours)))
        self._children[number] = child

    def _hold(self, task: "asyncio.Task[None]") -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def until_ready(self) -> None:
        for child in self._children.values():
            if not await child.receive():
                raise StartupError(f"The router died ({describe_exit(await child.exit_code())}).")

    async def keep(self) -> None:
        """Restarts dead workers. If there is only one, its death ends the command."""
        await asyncio.gather(*map(self._keep, self._children))

    async def _keep(self, number: int) -> None:
        while True:
            cause = describe_exit(await self._children[number].exit_code())
            if self._settings.workers == 1:
                raise StartupError(f"The router died ({cause}).")
            log.warning("worker %d died (%s), and is being restarted", number, cause)
            await asyncio.sleep(RESTART_SECONDS)
            self._spawn(number, await_ranks=False)
            if await self._children[number].receive():
                log.info("worker %d is back", number)

    async def drain(self) -> None:
        """Call it once `keep` has been cancelled. A worker that is itself stopped is left to `stop`."""
        for child in self._children.values():
            child.terminate()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.grace_period + 5):
                await asyncio.gather(*(child.exit_code() for child in self._children.values()))

    async def stop(self) -> None:
        self._listener.close()
        await asyncio.gather(*(child.stop(Stop()) for child in self._children.values()))

    def kill(self) -> None:
        for child in self._children.values():
            child.kill()

    async def _relay(self, end: socket.socket) -> None:
        line = await Line.over(end)
        async for message in line:
            self._lines.add(line)
            if isinstance(message, Ask):
                self._hold(asyncio.create_task(self._answer(line, message)))
            else:
                for other in self._lines - {line}:
                    other.send(message)
        line.close()
        self._lines.discard(line)
        self._retired = add([self._retired, self._pages.pop(line, "")], gauges=False)

    async def _answer(self, asker: Line, ask: Ask) -> None:
        shares: list[Share] = []

        async def hear(line: Line) -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    [share] = await line.ask(ask.topic, ask.since)
                shares.append(share)
                if share.metrics and line in self._lines:
                    self._pages[line] = share.metrics

        await asyncio.gather(*map(hear, self._lines))
        if ask.topic == "metrics":
            shares = [Share(page) for page in (*self._pages.values(), self._retired)]
        asker.send(Answer(ask.number, shares))
