"""Runs router processes on one listening socket: restarts them, and forwards the messages between them."""

import asyncio
import logging
import socket
from contextlib import suppress

from msgspec import structs

from baton.process.messages import RouterBoot
from metrics.exposition import add
from node.logs import LogSettings
from node.process.child import Child, describe_exit
from node.process.messages import Ready, Stop
from node.settings import StartupError
from router.settings import RouterSettings
from router.workers import Answer, Ask, Snapshot, WorkerChannel

log = logging.getLogger("baton.router")

ANSWER_SECONDS = 1.0
RESTART_SECONDS = 0.5


class Routers:
    """The parent keeps the listener open, so connections wait while a worker restarts. Always call `stop`."""

    def __init__(self, settings: RouterSettings, logs: LogSettings, listener: socket.socket) -> None:
        self._settings, self._logs, self._listener = settings, logs, listener
        self._children: dict[int, Child[Ready]] = {}
        self._channels: set[WorkerChannel] = set()  # of the workers that have sent a message, and so can answer
        self._tasks: set[asyncio.Task[None]] = set()
        # Scrapes sum each worker's latest metrics page and the dead workers' counts, so no counter ever decreases.
        self._pages: dict[WorkerChannel, str] = {}
        self._dead_workers_page = ""

    def start(self, *, await_ranks: bool) -> None:
        for number in range(self._settings.workers):
            self._spawn(number, await_ranks)

    def _spawn(self, number: int, await_ranks: bool) -> None:
        listener = self._listener.fileno()
        if self._settings.workers == 1:
            child = Child[Ready].spawn("baton.commands.router", Ready, [listener])
            child.send(RouterBoot(self._settings, self._logs, listener, await_ranks))
        else:
            ours, theirs = socket.socketpair()
            with theirs:
                child = Child[Ready].spawn("baton.commands.router", Ready, [listener, theirs.fileno()])
                child.send(RouterBoot(self._settings, self._logs, listener, await_ranks, number, theirs.fileno()))
            self._track(asyncio.create_task(self._forward(ours)))
        self._children[number] = child

    def _track(self, task: "asyncio.Task[None]") -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def until_ready(self) -> None:
        for child in self._children.values():
            if not await child.receive():
                raise StartupError(f"The router died ({describe_exit(await child.exit_code())}).")

    async def supervise(self) -> None:
        """Restarts dead workers. If there is only one, its death ends the command."""
        await asyncio.gather(*map(self._supervise, self._children))

    async def _supervise(self, number: int) -> None:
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
        """Cancel `supervise` first. A worker that outlasts the grace period (a frozen one, say) is left to `stop`."""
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

    async def _forward(self, end: socket.socket) -> None:
        channel = await WorkerChannel.connect(end)
        async for message in channel:
            self._channels.add(channel)
            if isinstance(message, Ask):
                self._track(asyncio.create_task(self._answer(channel, message)))
            else:
                for other in self._channels - {channel}:
                    other.send(message)
        channel.close()
        self._channels.discard(channel)
        self._dead_workers_page = add([self._dead_workers_page, self._pages.pop(channel, "")], gauges=False)

    async def _answer(self, asker: WorkerChannel, ask: Ask) -> None:
        snapshots: list[Snapshot] = []

        async def collect(channel: WorkerChannel) -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    [snapshot] = await channel.ask(ask.topic, ask.since)
                snapshots.append(snapshot)
                if snapshot.metrics and channel in self._channels:
                    self._pages[channel] = snapshot.metrics

        await asyncio.gather(*map(collect, self._channels))
        if ask.topic == "metrics":
            # A worker that is slow or dead still counts, by its last page.
            pages = [Snapshot(page) for page in (*self._pages.values(), self._dead_workers_page)]
            snapshots = pages + [structs.replace(snapshot, metrics="") for snapshot in snapshots]
        asker.send(Answer(ask.number, snapshots))
