"""Kills and freezes busy ranks, and tells how long that paused the streams."""

import asyncio
import itertools
import random
from collections import Counter, defaultdict
from contextlib import suppress
from statistics import median
from time import perf_counter
from typing import NamedTuple

import psutil

from benchmarks.streams import Stream
from tests.processes import Baton

WAKE_SECONDS = 5  # half of the frozen ranks wake after their work has moved; the engine replaces the others


class Fault(NamedTuple):
    kind: str
    pool: str
    time: float

    def pause(self, streams: list[Stream]) -> float:
        """The longest gap between two tokens, among those that were open when it struck or opened just after."""
        running = (stream.times for stream in streams if stream.times[0] < self.time < stream.times[-1])
        gaps = (gap for times in running for gap in itertools.pairwise(times))
        return max((end - start for start, end in gaps if start < self.time + 0.2 and end > self.time), default=0.0)


def _pool(rank: dict) -> str:
    return "image" if rank["model"] == "image" else rank["role"]


def _wake(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.resume()


class Saboteur:
    def __init__(self, server: Baton, seconds: float, rng: random.Random) -> None:
        self._server, self._seconds, self._rng = server, seconds, rng
        self._faults: list[Fault] = []
        self._frozen: list[psutil.Process] = []

    async def run(self) -> None:
        """Spares a pool that already lacks a rank, so that a text's pause includes no restart."""
        while True:
            await asyncio.sleep(self._seconds)
            ranks = await asyncio.to_thread(self._server.ranks)
            short = {_pool(rank) for rank in ranks if rank["state"] != "ready"}
            if busy := [rank for rank in ranks if rank["in_flight"] and _pool(rank) not in short]:
                (rank,) = self._rng.choices(busy, [rank["in_flight"] ** 0.5 for rank in busy])
                with suppress(psutil.NoSuchProcess):  # its engine has just replaced it
                    self._strike(rank)
                while await asyncio.to_thread(self._server.ranks, pid=rank["pid"], state="ready"):
                    await asyncio.sleep(0.1)  # until the router has noticed, so that each pause has one cause

    def _strike(self, rank: dict) -> None:
        process, kind = psutil.Process(rank["pid"]), self._rng.choice(["kill", "freeze"])
        self._faults.append(Fault(kind, _pool(rank), perf_counter()))
        if kind == "kill":
            process.kill()
            return
        process.suspend()
        self._frozen.append(process)
        if self._rng.random() < 0.5:
            asyncio.get_running_loop().call_later(WAKE_SECONDS, _wake, process)

    def wake_all(self) -> None:
        for process in self._frozen:
            _wake(process)

    @property
    def killed_and_froze(self) -> bool:
        return {fault.kind for fault in self._faults} == {"kill", "freeze"}

    def report(self, streams: list[Stream]) -> None:
        counts = Counter(f"{fault.kind} {fault.pool}" for fault in self._faults)
        print(f"faults: {counts.total()} ({', '.join(f'{count} {name}' for name, count in sorted(counts.items()))})")
        pauses = defaultdict(list)
        for fault in self._faults:
            if fault.pool == "decode" and (pause := fault.pause(streams)):
                pauses[fault.kind].append(pause)
        for kind, seconds in pauses.items():
            print(f"longest pause after a decode {kind}: median {median(seconds):.2f} s, worst {max(seconds):.2f} s")
