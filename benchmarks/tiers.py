"""What the cache's tiers give, and what they cost.

python -m benchmarks.tiers first-token [MODEL]   a long prefix: cold, from host memory, and from files after a restart
python -m benchmarks.tiers chat [MODEL]          `baton bench`'s chat workload, which reuses nothing
python -m benchmarks.tiers opening [MODEL]       a start on a folder of few blocks, and of ten times as many
python -m benchmarks.tiers trace TRACE           a Mooncake-format trace, simulated
"""

import argparse
import json
import logging
import os
import signal
import tempfile
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from random import Random
from statistics import median

import msgspec
import uvloop
from msgspec import structs

from adapter.payload import Payload
from adapter.roles import Role
from baton.cli import DEFAULT_MODEL
from baton.simulate.costs import Costs, TierCosts
from baton.simulate.run import simulate
from baton.trace import read_trace
from benchmarks.lora import chat as chat_speed
from node.rank.boot.tiers import geometry_of_files
from node.settings import TierSettings
from node.tiers.disk import ROOT, Disk
from node.tiers.folder import MAX_KNOWN
from node.tiers.jobs import Lookup, Sweep
from node.weights.locate import locate
from router.settings import DispatchSettings
from tests.processes import Baton, serve, until

FLAGS = ("--served-model-name", "base", "--speculate", "off", "--ranks", "mixed=1")
GIB = 2**30


def send(server: Baton, prompt: list[int]) -> closing[HTTPConnection]:
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    connection = HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps(body | {"model": "base", "stream": True}))
    return closing(connection)


def timed(server: Baton, prompt: list[int]) -> tuple[float, list[int]]:
    """The seconds to the first token, and the tokens."""
    began, times, tokens = time.perf_counter(), [], []
    with send(server, prompt) as connection:
        for line in (line for line in connection.getresponse() if line.startswith(b"data: {")):
            times.append(time.perf_counter() - began)
            tokens += json.loads(line[6:])["choices"][0]["token_ids"]
    return times[0], tokens


def first_token(args: argparse.Namespace) -> None:
    model, rng = args.model or "HuggingFaceTB/SmolLM2-1.7B-Instruct", Random(0)
    prompt, other = ([rng.randrange(100, 250) for _ in range(args.tokens)] for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        flags = (*FLAGS, "--kv-blocks", args.tokens // 16 + 1, "--kv-host-gib", 2, "--kv-dir", folder)

        def report(server: Baton, tier: str, target: float) -> None:
            seconds, tokens = timed(server, prompt)
            restored = server.metric("baton_rank_tier_hit_tokens_total", tier=tier)
            print(
                f"{tier}: {seconds:.3f} s, {seconds / cold:.4f}x (target {target}); {restored:.0f} tokens restored; "
                f"{'the same' if tokens == expected else 'OTHER'} tokens",
                flush=True,
            )

        with serve(model, *flags) as server:
            cold, expected = timed(server.started(), prompt)
            print(f"cold: {cold:.2f} s", flush=True)
            # Another prompt takes the whole cache as soon as it is admitted, so it need not run to its end.
            with send(server, other):
                until(lambda: server.metric("baton_rank_prefix_cache_query_tokens_total") > len(prompt), "it runs")
            server.until_idle()
            report(server, "host", 0.05)
            server.process.send_signal(signal.SIGTERM)
            server.wait()
        os.sync()
        for path in Path(folder).rglob("*.kv"):  # so that they are read from the disk
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with serve(model, *flags) as server:
            report(server.started(), "files", 0.15)


def chat(args: argparse.Namespace) -> None:
    """The cache and both tiers are small, so after the warm-up every block is evicted from each in turn."""
    rng, host = Random(0), ("--kv-host-gib", 0.125)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        sides = {"none": (), "host": host, "host and files": (*host, "--kv-dir", folder, "--kv-dir-gib", 0.25)}
        model, speeds = args.model or DEFAULT_MODEL, {name: [] for name in sides}
        servers = {
            name: stack.enter_context(serve(model, *FLAGS, "--kv-blocks", 512, *own)) for name, own in sides.items()
        }
        for turn in range(-2, args.rounds):
            for name in [*sides][turn % 3 :] + [*sides][: turn % 3]:
                speed = uvloop.run(chat_speed(servers[name].started().url, ["base"], rng))
                speeds[name] += [speed] * (turn >= 0)
        for name, server in servers.items():
            ratios = [own / base for own, base in zip(speeds[name], speeds["none"], strict=True)]
            saved = server.metric("baton_rank_tier_saved_bytes_total") / GIB
            print(
                f"{name}: {median(speeds[name]):.0f} tokens/s, median ratio {median(ratios):.3f} "
                f"({min(ratios):.3f} to {max(ratios):.3f}; target 0.97), {saved:.1f} GiB saved"
            )


def opening(args: argparse.Namespace) -> None:
    """Nothing reads a file's contents while a folder is opened, so these are empty."""
    model, rng = args.model or DEFAULT_MODEL, Random(0)
    with tempfile.TemporaryDirectory() as scratch:

        def start(folder: Path) -> tuple[float, Payload]:
            began = time.perf_counter()
            with serve(model, *FLAGS, "--kv-dir", folder) as server:
                payload = server.started().ranks()[0]["payload"]
                return time.perf_counter() - began, msgspec.convert(payload, Payload)

        identity = start(Path(scratch, "warm-up"))[1]
        geometry = geometry_of_files(identity, locate(model, None, with_code=False).checksum())
        for blocks in (0, args.blocks, 10 * args.blocks):
            folder = Path(scratch, str(blocks))
            disk, digests = Disk(TierSettings(folder=str(folder)), geometry, None), []
            (own := folder / ROOT / disk.model).mkdir(parents=True)
            for index in range(blocks):
                digests.append(rng.randbytes(32))
                (own / f"{digests[-1].hex()}-0-{16 * (index % 250 + 1)}.kv").touch()

            def seconds(job: Lookup | Sweep, disk: Disk = disk) -> float:
                began = time.perf_counter()
                disk.run(job)
                return time.perf_counter() - began

            lookup = seconds(Lookup(geometry.groups, 16, digests[:250], range(len(digests[:250]))))
            listing = median(seconds(Sweep(geometry, GIB, [], MAX_KNOWN)) for _ in range(5))
            ready = median(start(folder)[0] for _ in range(args.rounds))
            print(f"{blocks} blocks: ready in {ready:.2f} s, a lookup in {lookup:.5f} s, listed in {listing:.3f} s")


def trace(args: argparse.Namespace) -> None:
    # Each answer is cut to two tokens, as in the placement benchmark.
    records = [structs.replace(each, output_length=min(each.output_length, 2)) for each in read_trace(Path(args.model))]
    shared = TierCosts(TierSettings(folder="shared", folder_bytes=args.folder_tokens * Costs.token_bytes))
    means = []
    for name, tiers in (("no tiers", None), ("a shared folder", shared)):
        costs = Costs(step_seconds=1e-6, cache_tokens=500_000, max_batch=256, max_batch_tokens=4096, tiers=tiers)
        summary = simulate([Role.MIXED] * 8, records, costs, DispatchSettings(poll_interval=0.5))
        means.append(summary.first_token_mean)
        print(
            f"{name}: {summary.cache_hits:.1%} of prompt tokens cached, "
            f"mean first token {summary.first_token_mean:.3f} s, {summary.refused} refused",
            flush=True,
        )
    print(f"simulated: {means[1] / means[0]:.2f}x the mean first token; the targets are 36% and 0.7x")


def main() -> None:
    commands = {"first-token": first_token, "chat": chat, "opening": opening, "trace": trace}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("model", nargs="?", metavar="MODEL or TRACE")
    parser.add_argument("--tokens", type=int, default=4000, help="of the prefix")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--blocks", type=int, default=10_000, help="in the smaller folder")
    parser.add_argument("--folder-tokens", type=int, default=64_000_000, help="that the simulated folder holds")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    commands[args.command](args)


if __name__ == "__main__":
    main()
