"""How the worker processes on one port act as one router. They have no common state, and talk through their parent."""

import asyncio
import itertools
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct, field

from router.dispatch.timeline import Record

Topic = Literal["metrics", "ranks", "status", "tenants"]
Slots = dict[int, dict[str, dict[str, float]]]  # counts, by time slot, model and counter name


class Snapshot(Struct, frozen=True, omit_defaults=True):
    """The state that only one worker has. Which fields are filled depends on the topic."""

    metrics: str = ""
    in_flight: dict[str, int] = {}  # tasks, by the address of each rank that the worker has a lease with
    waiting: dict[str, int] = {}  # requests by model, as is `running`
    running: dict[str, int] = {}
    waiting_loras: set[str] = set()  # names
    running_loras: set[str] = set()
    records: list[Record] = []
    history: Slots = {}
    tenants: bytes = b""  # the last good version of their file


def in_flight_of(snapshots: list[Snapshot]) -> Counter[str]:
    """All the workers' tasks, by the address of each rank."""
    total = Counter[str]()
    for snapshot in snapshots:
        total.update(snapshot.in_flight)
    return total


class Ask(Struct, frozen=True, tag=True):
    """A worker asks the parent, which asks every worker."""

    number: int
    topic: Topic
    since: int = 0  # the first slot of the history


class Answer(Struct, frozen=True, tag=True):
    number: int
    snapshots: list[Snapshot] = field(name="shares")


class Registered(Struct, frozen=True, tag=True):
    addresses: list[str]


class WorkerChannel:
    """The socket between a worker and the parent. Sending never blocks, so a stopped process holds up no other."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[list[Snapshot]]] = {}
        self.close = writer.close

    @classmethod
    async def connect(cls, end: socket.socket) -> "WorkerChannel":
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, message: Ask | Answer | Registered) -> None:
        if not self._writer.is_closing():
            data = msgspec.msgpack.encode(message)
            self._writer.write(len(data).to_bytes(4) + data)

    async def ask(self, topic: Topic, since: int = 0) -> list[Snapshot]:
        number = next(self._numbers)
        answer = self._asked[number] = asyncio.Future[list[Snapshot]]()
        self.send(Ask(number, topic, since))
        try:
            return await answer
        finally:
            del self._asked[number]

    async def __aiter__(self) -> AsyncIterator[Ask | Registered]:
        """Yields messages until the peer closes. `ask` gets its answers only while this is being iterated."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                data = await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(4)))
                message = msgspec.msgpack.decode(data, type=Ask | Answer | Registered)
                if not isinstance(message, Answer):
                    yield message
                elif (answer := self._asked.get(message.number)) and not answer.done():
                    answer.set_result(message.snapshots)


class Workers:
    """One worker's view of all the router's workers. With no channel, this worker is the only one."""

    def __init__(
        self,
        channel: WorkerChannel | None,
        snapshot: Callable[[Topic, int], Snapshot],
        register: Callable[[list[str]], None],
    ) -> None:
        self._channel, self._snapshot, self._register = channel, snapshot, register

    async def gather(self, topic: Topic, since: int = 0) -> list[Snapshot]:
        return await self._channel.ask(topic, since) if self._channel else [self._snapshot(topic, since)]

    def register(self, addresses: list[str]) -> None:
        self._register(addresses)
        if self._channel:
            self._channel.send(Registered(addresses))

    async def run(self) -> None:
        if self._channel:
            async for message in self._channel:
                if isinstance(message, Ask):
                    self._channel.send(Answer(message.number, [self._snapshot(message.topic, message.since)]))
                else:
                    with suppress(ValueError):  # too many ranks; the node gets that error when it registers here
                        self._register(message.addresses)
