"""How a command runs and ends: SIGTERM drains it, Ctrl-C or a second signal stops it at once."""

import asyncio
import functools
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

import typer
import uvloop

from node.settings import StartupError


class Lifetime:
    def __init__(self, task: "asyncio.Task[None]") -> None:
        self._task = task
        self._serving = False
        self._terminated = asyncio.Event()

    def on_signal(self, number: int) -> None:
        if number == signal.SIGTERM and self._serving and not self._terminated.is_set():
            self._terminated.set()
        elif not self._task.cancelling():
            self._task.cancel()

    async def until_terminated(self) -> None:
        """Before this is called there is nothing to drain, and SIGTERM stops the command at once."""
        self._serving = True
        await self._terminated.wait()


def run(main: Callable[[Lifetime], Coroutine[Any, Any, None]]) -> None:
    async def guarded() -> None:
        task = asyncio.current_task()
        assert task is not None
        lifetime = Lifetime(task)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, lifetime.on_signal, number)
        with suppress(asyncio.CancelledError):
            await main(lifetime)

    uvloop.run(guarded())


async def first_of(*waits: Awaitable[object]) -> None:
    """Returns, or raises, as the first of `waits` to finish does, and cancels the rest."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


def reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Prints a `StartupError`, which the user can fix, as one message with no traceback."""

    @functools.wraps(command)
    def reported(**values: Any) -> None:
        try:
            command(**values)
        except StartupError as error:
            print(f"Error: {error}", file=sys.stderr)
            raise typer.Exit(1) from None

    return reported
