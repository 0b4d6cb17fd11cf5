"""Offers a server ten times what it can serve, and compares its throughput to its peak: python -m benchmarks.overload

The peak is the best of several closed loops. Under overload, requests arrive at random whatever the answers, and the
measure starts once the queue is full. Other flags go to `baton serve`.
"""

import argparse
import asyncio
import random
from collections.abc import Coroutine
from statistics import quantiles
from time import perf_counter
from typing import Any

import aiohttp

from benchmarks.streams import Stream, session
from tests.processes import Baton, serve

PROMPT_TOKENS, OUTPUT_TOKENS = 32, range(16, 49)  # outputs differ, so that requests don't move in waves


class Load:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self.streams: list[Stream] = []
        self._http, self._rng = http, random.Random()

    def request(self) -> Coroutine[Any, Any, Stream]:
        self.streams.append(Stream())
        prompt = self._rng.choices(range(100, 250), k=PROMPT_TOKENS)
        body = {"prompt": prompt, "max_tokens": self._rng.choice(OUTPUT_TOKENS), "temperature": 0}
        return self.streams[-1].run(self._http, body)

    async def client(self) -> None:
        while True:
            await self.request()

    async def arrivals(self, rate: float) -> None:
        due = perf_counter()
        async with asyncio.TaskGroup() as group:
            while True:
                due += self._rng.expovariate(rate)
                await asyncio.sleep(due - perf_counter())
                group.create_task(self.request())

    async def throughput(self, tasks: list[Any], warm: Any, seconds: float) -> float:
        """Output tokens per second, once `warm()` holds. Afterwards `streams` has those sent meanwhile."""
        running = asyncio.gather(*tasks)
        while not warm():
            await asyncio.sleep(0.1)
        began = perf_counter()
        await asyncio.sleep(seconds)
        ended = perf_counter()
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
        assert not (errors := {stream.error for stream in self.streams if not stream.refused} - {None}), errors
        tokens = sum(began <= time for stream in self.streams for time in stream.times)
        self.streams = [stream for stream in self.streams if stream.sent >= began]
        return tokens / (ended - began)


async def closed_loop(server: Baton, clients: int, seconds: float) -> float:
    async with session(server.url, server.key) as http:
        load = Load(http)
        tasks = [load.client() for _ in range(clients)]
        speed = await load.throughput(tasks, lambda: len(load.streams) >= 2 * clients, seconds)
    print(f"{clients} clients: {speed:.0f} tokens/s", flush=True)
    return speed


async def overload(server: Baton, peak: float, factor: float, seconds: float) -> None:
    capacity = peak * len(OUTPUT_TOKENS) / sum(OUTPUT_TOKENS)
    async with session(server.url) as http:
        load = Load(http)

        def warm() -> bool:
            first = [stream for stream in load.streams if stream.times]
            return len(first) > 128 and any(stream.status == 429 for stream in load.streams)

        speed = await load.throughput([load.arrivals(factor * capacity)], warm, seconds)
    refusals = [1000 * (stream.answered - stream.sent) for stream in load.streams if stream.status == 429]
    offered, cuts = len(load.streams) / seconds, quantiles(refusals, n=100, method="inclusive")
    print(f"{offered:.0f} requests/s, {offered / capacity:.1f} times the peak's: {speed:.0f} tokens/s", end="")
    print(f", which is {speed / peak:.0%} of the peak")
    print(f"{len(refusals)} of {len(load.streams)} refused: median {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, nargs="+", default=[16, 64, 128], help="of each closed loop")
    parser.add_argument("--factor", type=float, default=10)
    parser.add_argument("--seconds", type=float, default=30, help="of each measure")
    args, flags = parser.parse_known_args()
    with serve(args.model, "--speculate", "off", *flags) as server:
        peak = 0.0
        for clients in args.clients:
            peak = max(peak, asyncio.run(closed_loop(server.started(), clients, args.seconds)))
            server.until_idle()
        asyncio.run(overload(server, peak, args.factor, args.seconds))


if __name__ == "__main__":
    main()
