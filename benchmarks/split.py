"""A simulation of `--split auto` against always and never splitting, on four H100s that serve an 8B model in bfloat16.

    python -m benchmarks.split [TRACE]      TRACE is in Mooncake's format, and adds a workload

Never splitting is the same four ranks, all `mixed`. They pull cached prefixes over the fastest link in every row.
"""

import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from msgspec import structs

from adapter.roles import Role
from baton.simulate.costs import Costs
from baton.simulate.run import simulate
from baton.simulate.summary import Summary
from baton.trace import BLOCK_TOKENS, Record, read_trace
from router.settings import DispatchSettings

BANDWIDTH, ARITHMETIC = 0.75 * 3.0e12, 0.55 * 798e12  # the shares of an H100's limits that a step is assumed to reach
PARAMETERS, TOKEN_BYTES, PAIR_FLOPS = 8e9, 128 * 1024, 4 * 32 * 4096
H100 = Costs(
    prefill_speed=ARITHMETIC / (2 * PARAMETERS),
    step_seconds=2 * PARAMETERS / BANDWIDTH,
    context_speed=BANDWIDTH / TOKEN_BYTES,
    attention_speed=ARITHMETIC / PAIR_FLOPS,
    cache_tokens=420_000,
    block_size=64,
    max_batch=1024,
    max_batch_tokens=8192,
    token_bytes=TOKEN_BYTES,
)
RANKS = 4
LINKS = (0.3, 1, 3, 10, 50)  # GB/s
LOADS = (0.3, 0.8)  # light and heavy, as shares of what never splitting serves at saturation


@dataclass(frozen=True)
class Workload:
    name: str
    records: list[Record]  # only the ratios of their times matter
    prefill_ranks: int
    block_size: int = H100.block_size

    def run(self, split: str, link: float, rate: float | None) -> Summary:
        """`rate` is in requests per second. With None, all arrive at once."""
        scale = 1000 * len(self.records) / rate / self.records[-1].timestamp if rate else 0
        records = [structs.replace(each, timestamp=each.timestamp * scale) for each in self.records]
        roles = [Role.PREFILL] * self.prefill_ranks + [Role.DECODE] * (RANKS - self.prefill_ranks)
        settings = DispatchSettings(split="always" if split == "always" else "auto", max_queue=len(records))
        costs = replace(H100, link_speed=1e9 * link, block_size=self.block_size)
        return simulate([Role.MIXED] * RANKS if split == "never" else roles, records, costs, settings)


def poisson(count: int, prompts: list[tuple[int, int]], outputs: tuple[int, int], seed: int) -> list[Record]:
    """Lengths are uniform within their ranges, and each prompt takes one of the ranges in `prompts`."""
    rng, now = Random(seed), 0.0
    return [
        Record(now := now + rng.expovariate(1), rng.randint(*rng.choice(prompts)), rng.randint(*outputs), ())
        for _ in range(count)
    ]


def workloads(trace: str | None = None, seed: int = 0) -> list[Workload]:
    short, long = (64, 1024), (4096, 12288)
    found = [
        Workload("chat", poisson(1200, [short], (32, 224), seed), prefill_ranks=2),
        Workload("long", poisson(300, [long], (64, 448), seed), prefill_ranks=2),
        Workload("both", poisson(500, [short, short, short, long], (64, 448), seed), prefill_ranks=2),
    ]
    if trace:
        found.append(Workload("trace", read_trace(Path(trace))[:400], prefill_ranks=3, block_size=BLOCK_TOKENS))
    return found


def scores(light: Summary, heavy: Summary, saturated: Summary) -> dict[str, float]:
    """More is better in each."""
    return {
        "latency, light": 1 / light.latency_mean,
        "latency, heavy": 1 / heavy.latency_mean,
        "goodput, light": light.goodput,
        "goodput, heavy": heavy.goodput,
        "throughput": saturated.throughput,
    }


def compare(workload: Workload) -> Iterator[tuple[float, dict[str, tuple[float, bool]]]]:
    """For each link and measure: `auto` over the better baseline, and whether that is always splitting."""
    saturated = workload.run("never", max(LINKS), None)
    rates = [load * saturated.throughput for load in LOADS]
    never = scores(*(workload.run("never", max(LINKS), rate) for rate in rates), saturated)
    for link in LINKS:
        auto, always = (
            scores(*(workload.run(split, link, rate) for rate in [*rates, None])) for split in ("auto", "always")
        )
        yield link, {name: (auto[name] / max(always[name], never[name]), always[name] > never[name]) for name in auto}


def main(trace: str | None = None) -> None:
    cells = []
    for workload in workloads(trace):
        for link, ratios in compare(workload):
            if not cells:
                print("| Workload | GB/s |", " | ".join(ratios), "|")
            row = (f"{ratio:.2f}{'*' * always_wins}" for ratio, always_wins in ratios.values())
            print(f"| {workload.name} | {link:g} |", " | ".join(row), "|", flush=True)
            cells += [(ratio, f"{name}, {workload.name}, {link:g} GB/s") for name, (ratio, _) in ratios.items()]
    print("Simulated. Above 1, auto is ahead. A * marks where always splitting beats never splitting.")
    print("The worst cell is {:.3f}: {}.".format(*min(cells)))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main(*sys.argv[1:])
