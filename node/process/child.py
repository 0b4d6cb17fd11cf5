"""A child process that never outlives its parent, and the channel between the two."""

import asyncio
import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Generic, Protocol, Self, TypeVar

from adapter.wire import Decoder, encode

log = logging.getLogger("baton.engine")
T = TypeVar("T")

JOIN_SECONDS = 3.0  # the wait for a child to exit after a stop request, and again after SIGTERM
KILL_SECONDS = 30.0  # the wait after SIGKILL, in which a large process gives its memory back
_POLL_SECONDS = 0.005
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MOST_FDS = 16  # in one message


class Channel(Generic[T]):
    """Receives messages of the type `kind`."""

    def __init__(self, fd: int, kind: Any) -> None:
        self._connection: Connection[Any, Any] = Connection(fd)
        self._decode = Decoder[T](kind)
        self.fileno, self.close = self._connection.fileno, self._connection.close

    def send(self, message: object) -> None:
        with suppress(OSError):  # the other side has died, and `receive` will say so
            self._connection.send_bytes(encode(message))

    def receive(self) -> T | None:
        """None once the other side has gone."""
        try:
            return self._decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            return None

    def send_fds(self, fds: Sequence[int]) -> None:
        with suppress(OSError), self._socket() as ours:
            socket.send_fds(ours, [b"."], fds)

    def receive_fds(self) -> list[int]:
        """Empty once the other side has gone."""
        with self._socket() as ours:
            fds = socket.recv_fds(ours, 1, _MOST_FDS)[1]
        for fd in fds:
            os.set_inheritable(fd, False)
        return fds

    def _socket(self) -> socket.socket:
        return socket.socket(fileno=os.dup(self.fileno()))


class Process(Protocol):
    def terminate(self) -> None: ...

    def kill(self) -> None: ...

    def poll(self) -> int | None: ...


class Child(Generic[T]):
    """Settings go over the channel, since anyone can read a command line."""

    @classmethod
    def spawn(cls, module: str, kind: Any, fds: Sequence[int] = ()) -> Self:
        """Runs a module, which calls `join_parent`."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                # -P: a folder named `node` or `metrics` in the working directory must not shadow ours.
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                pass_fds=(theirs.fileno(), *fds),
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches the parent alone, which stops its children in order
            )
        return cls(process, ours, kind)

    def __init__(self, process: Process, ours: socket.socket, kind: Any) -> None:
        self._process = process
        self.terminate = process.terminate
        self._channel = Channel[T](ours.detach(), kind)
        self.send, self.send_fds = self._channel.send, self._channel.send_fds
        self._inbox: asyncio.Queue[T | None] = asyncio.Queue()
        self._gone = asyncio.Event()
        asyncio.get_running_loop().add_reader(self._channel.fileno(), self._read)
        self.kill = weakref.finalize(self, _kill, self._process)  # which also runs at interpreter exit

    def _read(self) -> None:
        message = self._channel.receive()
        self._inbox.put_nowait(message)
        if message is None:
            asyncio.get_running_loop().remove_reader(self._channel.fileno())
            self._channel.close()
            self._gone.set()

    @property
    def exited(self) -> bool:
        return self._gone.is_set()

    async def receive(self) -> T | None:
        """The child's next message, or None once it has exited."""
        return await self._inbox.get()

    async def exit_code(self) -> int:
        await self._gone.wait()
        while (code := self._process.poll()) is None:
            await asyncio.sleep(_POLL_SECONDS)
        return code

    async def exit_cause(self) -> str:
        return describe_exit(await self.exit_code())

    async def stop(self, request: object | None) -> None:
        """Sends the `request`, if any, then SIGTERM, then SIGKILL, until the child exits."""
        steps = [self.terminate] if request is None else [lambda: self.send(request), self.terminate]
        for step in steps:
            step()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._gone.wait(), JOIN_SECONDS)
                break
        await asyncio.to_thread(self.kill)


def _kill(process: Process) -> None:
    """Even SIGKILL doesn't end a thread that is in a call to a hung disk or driver, so the wait has a limit."""
    process.kill()
    deadline = time.monotonic() + KILL_SECONDS
    while process.poll() is None:
        if time.monotonic() > deadline:
            return log.warning("a process is still there %g s after SIGKILL. A disk or a GPU may hang.", KILL_SECONDS)
        time.sleep(_POLL_SECONDS)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    hint = ", which is what the kernel sends when memory runs out" if code == -signal.SIGKILL else ""
    names = {each.value: each.name for each in signal.Signals}  # most real-time signals have none
    return f"exit code {code}: signal {names.get(-code, -code)}{hint}"


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


def adopt_orphans(adopt: bool) -> None:
    """Whether orphans among this process's descendants become its children, even those with sessions of their own."""
    _prctl(_PR_SET_CHILD_SUBREAPER, adopt)


def die_with_parent() -> None:
    """Where the kernel can't kill an orphan, the channel's closing tells it to exit."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def join_parent(kind: Any) -> Channel[Any]:
    """The child's end of the channel."""
    die_with_parent()
    fd = int(sys.argv[1])
    os.set_inheritable(fd, False)
    return Channel(fd, kind)
