"""Times the KV handoff between two real ranks on this machine: python -m benchmarks.handoff

The speed is that of a whole prompt's blocks, from the order to pull them until the rank confirms them, with prefill
already over, into memory that is committed. The share is what an ordinary request waits for on a server that has just
started with the default cache: there most chunks move while later ones are computed.

--against COMMIT times that commit's ranks too. They take turns with this checkout's, and with a bare socket.
"""

import argparse
import asyncio
import mmap
import multiprocessing
import random
import socket
import subprocess
import tempfile
from collections.abc import Generator
from contextlib import ExitStack, closing
from itertools import count, islice
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
import zmq

from adapter.auth import Keys
from adapter.messages import Cancel, Claim, Dispatch, GetPayload, Order, Output, Received, Reply, Returned, Submit
from adapter.roles import Stage
from adapter.sockets import dial
from adapter.wire import Decoder, encode
from adapter.work import TextWork
from benchmarks.streams import Stream, session
from router.ranks.state import RankState
from tests.node.text.checkpoints import make_checkpoint
from tests.processes import Baton, serve

SECRET = "a secret for this benchmark"
SPLIT = ("--ranks", "prefill=1,decode=1", "--split", "always")
LINKS = {
    "shm": (),
    "plain": ("--transport", "tcp", "--handoff-encryption", "off"),
    "encrypted": ("--transport", "tcp"),
}
KV_OF_8B = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
decode = Decoder[Reply](Reply)


class Rank:
    """Gives a rank orders, as a router would."""

    def __init__(self, context: zmq.Context[Any], address: str) -> None:
        self.state, self._socket = RankState(address, 0), dial(context, address, Keys(SECRET))
        self._socket.send_multipart([b"", encode(GetPayload("", Claim()))])
        report = decode(self._socket.recv_multipart()[1]).report
        self.state.adopt(report.lease)
        self.state.update(report.payload, 0)

    def order(self, order: Order) -> None:
        self.state.sent += 1
        self._socket.send_multipart([b"", encode(Dispatch("", self.state.lease, self.state.sent, [order]))])

    def wait_for(self, kind: type) -> Any:
        while self._socket.poll(10_000):
            for event in decode(self._socket.recv_multipart()[1]).report.events:
                assert not isinstance(event, Returned), event
                if isinstance(event, kind):
                    return event
        raise TimeoutError(f"no {kind.__name__} came")


def transfers(server: Baton, prompt: list[int], size: int) -> Generator[float]:
    """The seconds of one handoff after another. The prefill rank has the prompt cached."""
    context, key = zmq.Context(), bytes(16)
    try:
        sender, receiver = (Rank(context, server.ranks(role=role)[0]["address"]) for role in ("prefill", "decode"))
        for task in map(str, count()):
            sender.order(Submit(task, task, TextWork(prompt, 2), (Stage.PREFILL,), key, hands_off=True))
            sender.wait_for(Output)
            work, began = TextWork(prompt, 2, cache_salt=task), perf_counter()  # a new salt, so it pulls every block
            receiver.order(Submit(task, task, work, (Stage.DECODE,), key, sender.state.source(task)))
            assert receiver.wait_for(Received).size == size
            seconds = perf_counter() - began
            receiver.order(Cancel(task))
            yield seconds
    finally:
        context.destroy()


async def waits(server: Baton, prompts: list[list[int]]) -> tuple[float, float]:
    """Median seconds: to the second token, and from the first until the decode rank has all the blocks."""
    second_tokens, handoffs = [], []
    async with session(server.url) as http:
        for prompt in prompts:
            before = server.metric("baton_handoff_seconds_sum")
            stream = await Stream().run(http, {"prompt": prompt, "max_tokens": 2, "temperature": 0})
            assert not stream.error, stream.error
            second_tokens.append(stream.times[1] - stream.sent)
            handoffs.append(server.metric("baton_handoff_seconds_sum") - before)
    return median(second_tokens), median(handoffs)


def bare_socket(size: int) -> Generator[float]:
    """The seconds in which one plain connection between two processes moves this many bytes, again and again."""
    buffer = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))  # begins on a page, as a cache does
    buffer[:] = b"x" * size
    with socket.create_server(("127.0.0.1", 0)) as listener:
        far, near = socket.create_connection(listener.getsockname()), listener.accept()[0]

    def send() -> None:
        near.close()
        while far.recv(1):
            far.sendall(buffer)

    multiprocessing.get_context("fork").Process(target=send, daemon=True).start()
    with far, near:
        while True:
            left, began = buffer, perf_counter()
            near.sendall(b".")
            while left:
                left = left[near.recv_into(left, len(left), socket.MSG_WAITALL) :]
            yield perf_counter() - began


def checkout(commit: str, folder: str) -> None:
    """With this checkout's native kernels, which have no part in a handoff."""
    root = Path(__file__).parents[1]
    archive = subprocess.run(["git", "archive", commit], cwd=root, capture_output=True, check=True)
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    for library in root.glob("node/kernels/cpu/*.so"):
        Path(folder, library.relative_to(root)).symlink_to(library)


def speeds(args: argparse.Namespace, link: str, versions: dict[str, dict[str, Any]]) -> None:
    prompt = random.Random(0).choices(range(100, 250), k=args.tokens)
    flags = (*SPLIT, *LINKS[link], "--kv-blocks", args.tokens // 8 + 16, "--commit-cache")
    with ExitStack() as stack:
        servers = {name: stack.enter_context(serve(args.model, *flags, **each)) for name, each in versions.items()}
        for server in servers.values():
            assert server.started().http("/v1/completions", {"prompt": prompt, "max_tokens": 1})[0] == 200
        payload = servers["this"].ranks()[0]["payload"]
        size = -(-args.tokens // payload["block_size"]) * payload["block_bytes"]
        timers = {name: transfers(server, prompt, size) for name, server in servers.items()}
        if link != "shm":
            timers = {"bare socket": bare_socket(size), **timers}
        for timer in timers.values():
            stack.enter_context(closing(timer))
        rounds = list(islice(zip(*timers.values(), strict=True), args.transfers))
    for name, seconds in zip(timers, zip(*rounds, strict=True), strict=True):
        rates = f"{size / median(seconds) / 1e9:.2f} | {size / min(seconds) / 1e9:.2f}"
        print(f"| {link} | {name} | {size / 1e6:.1f} | {rates} |", flush=True)


def shares(args: argparse.Namespace, link: str, versions: dict[str, dict[str, Any]]) -> None:
    rng = random.Random(0)
    prompts = [rng.choices(range(100, 250), k=args.tokens) for _ in range(args.requests)]
    for name, options in versions.items():
        with serve(args.model, *SPLIT, *LINKS[link], "--speculate", "off", **options) as server:
            second, handoff = asyncio.run(waits(server.started(), prompts))
        print(f"| {link} | {name} | {1000 * second:.0f} | {1000 * handoff:.1f} | {handoff / second:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or 8b-kv: a toy with an 8B's KV"
    )
    parser.add_argument("--tokens", type=int, default=1024, help="in the prompt")
    parser.add_argument("--requests", type=int, default=5, help="for the share; 0 leaves it out")
    parser.add_argument("--transfers", type=int, default=30, help="for the speed; 0 leaves it out")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=list(LINKS))
    parser.add_argument("--against", metavar="COMMIT")
    args = parser.parse_args()
    env = {"BATON_CLUSTER_SECRET": SECRET}
    versions: dict[str, dict[str, Any]] = {"this": {"env": env}}
    with tempfile.TemporaryDirectory() as folder:
        if args.model == "8b-kv":
            sizes = KV_OF_8B | {"max_position_embeddings": 2 * args.tokens}
            args.model = make_checkpoint(Path(folder, "model"), dtype=torch.bfloat16, **sizes)
        if args.against:
            checkout(args.against, folder)
            versions[args.against] = {"cwd": folder, "env": env | {"PYTHONPATH": folder}}
        tables = [
            (speeds, args.transfers, "MB | Median GB/s | Best GB/s"),
            (shares, args.requests, "Second token, ms | Handoff, ms | Share"),
        ]
        for table, samples, columns in tables:
            if samples:
                print(f"\n| Link | Code | {columns} |\n|---|---|---|---|---|")
                for link in args.links:
                    table(args, link, versions)


if __name__ == "__main__":
    main()
