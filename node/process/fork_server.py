"""A process that imports torch and the model's libraries once, and then forks a node's workers.

The imports take seconds, and a fork takes none, so workers start and restart sooner, and share the libraries' memory.
Each worker is handed over to the engine as a child of its own, so none depends on the server once it runs.
"""

import asyncio
import gc
import os
import select
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from signal import SIGKILL, SIGTERM

from msgspec import Struct

from node.process.child import Channel, Child, adopt_orphans, die_with_parent
from node.process.messages import Preload, ToEngine, ToRank
from node.settings import StartupError


class Forked(Struct, frozen=True, tag=True):
    pid: int
    fds: list[int]  # the numbers that the engine's sockets have in the worker


class Preloaded(Struct, frozen=True, tag=True):
    pass


class ForkServer:
    """The engine's end. The server starts on first use, and again if it has died. Linux only."""

    def __init__(self, preload: Preload) -> None:
        self._preload = preload
        self._server: Child[Forked | Preloaded] | None = None
        self._turn = asyncio.Lock()

    async def fork(self, fds: Sequence[int]) -> tuple[Child[ToEngine], dict[int, int]]:
        """A new worker that has these sockets, and the number of each in that worker."""
        async with self._turn:
            try:
                return await self._fork(await self._running(), fds)
            except BaseException:  # cancelled too: a late answer must not be taken for the next worker's
                self.close()
                raise

    async def _running(self) -> Child[Forked | Preloaded]:
        if self._server is None or self._server.exited:
            self.close()
            self._server = Child.spawn("node.rank", Forked | Preloaded)
            self._server.send(self._preload)
            await _answer(self._server)
        return self._server

    async def _fork(
        self, server: Child[Forked | Preloaded], fds: Sequence[int]
    ) -> tuple[Child[ToEngine], dict[int, int]]:
        ours, theirs = socket.socketpair()
        with ours, theirs, _adopting_orphans():
            server.send_fds([theirs.fileno(), *fds])
            forked = await _answer(server)
            assert isinstance(forked, Forked)
            return Child(_Adopted(forked.pid), ours, ToEngine), dict(zip(fds, forked.fds, strict=True))

    def close(self) -> None:
        if self._server:
            self._server.kill()
            self._server = None


async def _answer(server: Child[Forked | Preloaded]) -> Forked | Preloaded:
    if (answer := await server.receive()) is None:
        raise StartupError(f"The process that forks the ranks died ({await server.exit_cause()})")
    return answer


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    adopt_orphans(True)
    try:
        yield
    finally:
        adopt_orphans(False)


class _Adopted:
    """What `subprocess.Popen` offers, for a child that this process did not start."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._code: int | None = None
        self._waiting = threading.Lock()

    def terminate(self) -> None:
        self._signal(SIGTERM)

    def kill(self) -> None:
        self._signal(SIGKILL)

    def _signal(self, number: int) -> None:
        if self._code is None:  # or the id may be another process's by now
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def poll(self) -> int | None:
        with self._waiting:
            if self._code is None:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
                self._code = os.waitstatus_to_exitcode(status) if pid else None
            return self._code


def serve_forks(engine: Channel[ToRank]) -> Channel[ToRank]:
    """The server's end, once it has preloaded. It returns only in a new worker, with that worker's own channel."""
    gc.freeze()  # a collection in a worker would write to every object, and so copy its page
    engine.send(Preloaded())
    while fds := engine.receive_fds():
        channel, *sockets = fds
        if not (pid := _fork_orphan()):
            engine.close()
            os.setsid()
            select.select([channel], [], [])  # the engine writes only once it has adopted this process
            die_with_parent()
            return Channel(channel, ToRank)
        for fd in fds:
            os.close(fd)
        engine.send(Forked(pid, sockets))
    os._exit(0)


def _fork_orphan() -> int:
    """Like `os.fork`, but by way of a process that has exited when this returns, so the new one has been adopted."""
    reading, writing = os.pipe()
    with os.fdopen(reading) as reader, os.fdopen(writing, "w") as writer:
        if between := os.fork():
            writer.close()
            os.waitpid(between, 0)
            return int(reader.readline())
        if pid := os.fork():
            print(pid, file=writer, flush=True)
            os._exit(0)
        return 0
