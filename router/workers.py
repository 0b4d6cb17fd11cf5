"""How the workers of one port act as one router. They share no state, and speak through the process that runs them."""

import asyncio
import itertools
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from router.dispatch.timeline import Record

Topic = Literal["metrics", "ranks", "status"]
Slots = dict[int, dict[str, dict[str, float]]]  # by slot of time, then by model: what was counted in it


class Share(Struct, frozen=True, omit_defaults=True):
    """What only one worker knows. Which fields are filled depends on the topic."""

    metrics: str = ""
    in_flight: dict[str, int] = {}  # by address, for each rank that it has a lease with
    waiting: dict[str, int] = {}  # these two by model
    running: dict[str, int] = {}
    records: list[Record] = []
    history: Slots = {}


class Ask(Struct, frozen=True, tag=True):
    """A worker asks the parent, which asks every worker."""

    number: int
    topic: Topic
    since: int = 0  # the first slot of the history


class Answer(Struct, frozen=True, tag=True):
    number: int
    shares: list[Share]


class Registered(Struct, frozen=True, tag=True):
    addresses: list[str]


class Line:
    """Between a worker and the parent. Sending never blocks, so a stopped process holds up no other."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[list[Share]]] = {}
        self.close = writer.close

    @classmethod
    async def over(cls, end: socket.socket) -> "Line":
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, message: Ask | Answer | Registered) -> None:
        if not self._writer.is_closing():
            data = msgspec.msgpack.encode(message)
            self._writer.write(len(data).to_bytes(4) + data)

    async def ask(self, topic: Topic, since: int = 0) -> list[Share]:
        number = next(self._numbers)
        answer = self._asked[number] = asyncio.Future[list[Share]]()
        self.send(Ask(number, topic, since))
        try:
            return await answer
        finally:
            del self._asked[number]

    async def __aiter__(self) -> AsyncIterator[Ask | Registered]:
        """Until the other side has gone. Answers arrive only while this is being read."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                data = await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(4)))
                message = msgspec.msgpack.decode(data, type=Ask | Answer | Registered)
                if not isinstance(message, Answer):
                    yield message
                elif (answer := self._asked.get(message.number)) and not answer.done():
                    answer.set_result(message.shares)


class Workers:
    """All of them, as one of them sees them. With no line, it is the only one."""

    def __init__(
        self, line: Line | None, share: Callable[[Topic, int], Share], register: Callable[[list[str]], None]
    ) -> None:
        self._line, self._share, self._register = line, share, register

    async def gather(self, topic: Topic, since: int = 0) -> list[Share]:
        return await self._line.ask(topic, since) if self._line else [self._share(topic, since)]

    def register(self, addresses: list[str]) -> None:
        self._register(addresses)
        if self._line:
            self._line.send(Registered(addresses))

    async def run(self) -> None:
        if self._line:
            async for message in self._line:
                if isinstance(message, Ask):
                    self._line.send(Answer(message.number, [self._share(message.topic, message.since)]))
                else:
                    with suppress(ValueError):  # too many ranks, of which the node hears once it reaches this worker
                        self._register(message.addresses)
