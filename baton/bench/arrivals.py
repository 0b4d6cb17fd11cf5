"""When calls are made: as clients become free, or by a timetable."""

import asyncio
from collections.abc import Callable, Iterable
from random import Random
from time import perf_counter

from baton.bench.calls import Call, Outcome, TextCall
from baton.bench.client import Client
from baton.bench.prompts import prompt

_MIN_IDLE = 0.1  # seconds that `cut_idle` leaves of an idle period, so that the server's threads still go to sleep


async def closed_loop(client: Client, calls: Iterable[Call], clients: int) -> list[Outcome]:
    waiting, outcomes = iter(calls), []

    async def one_client() -> None:
        for call in waiting:
            outcomes.append(await client.make(Outcome(call)))

    await asyncio.gather(*(one_client() for _ in range(clients)))
    return outcomes


async def open_loop(
    client: Client,
    timetable: Iterable[tuple[float, Call]],
    *,
    cut_idle: bool = False,
    give_up: Callable[[list[Outcome]], bool] = lambda outcomes: False,
) -> list[Outcome]:
    """Makes each call at its time, however many are open. Once `give_up` is true, the rest are abandoned.

    `cut_idle` skips ahead whenever no call is open. That does not change which calls overlap.
    """
    outcomes: list[Outcome] = []
    running: set[asyncio.Task[Outcome]] = set()
    origin = perf_counter()

    async def until_one_ends(timeout: float | None) -> None:
        done, _ = await asyncio.wait(running, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            running.remove(task)
            task.result()

    try:
        for due, call in timetable:
            while running and (wait := origin + due - perf_counter()) > 0.001:  # the loop's timers are no finer
                await until_one_ends(wait)
                if give_up(outcomes):
                    return outcomes
            if cut_idle and not running:
                origin = min(origin, perf_counter() + _MIN_IDLE - due)
            await asyncio.sleep(max(0, origin + due - perf_counter()))
            outcomes.append(Outcome(call))
            running.add(asyncio.create_task(client.make(outcomes[-1])))
        while running and not give_up(outcomes):
            await until_one_ends(None)
        return outcomes
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


def poisson(rate: float, count: int, pattern: int, rng: Random) -> list[tuple[float, Call]]:
    """One prompt in four is long. `pattern` seeds the lengths and arrival times; `rng` only the words.

    Given the first and last, Poisson arrivals are uniform. Drawing them so gives even a short run exactly `rate`.
    """
    shape = Random(pattern)
    times = sorted([0, count - 1, *(shape.uniform(0, count - 1) for _ in range(count - 2))][:count])
    lengths = shape.sample([1024 if index % 4 == 3 else 64 for index in range(count)], count)
    return [(time / rate, TextCall(prompt(length, rng), 64)) for time, length in zip(times, lengths, strict=True)]


async def settle(client: Client, pause: float) -> None:
    """A server takes a while to notice abandoned calls, and their work must not fall into the next measurement."""
    await asyncio.sleep(pause)
    await client.make(Outcome(TextCall(prompt(8, Random()), 2)))
