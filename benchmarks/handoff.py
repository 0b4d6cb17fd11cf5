"""Times the KV handoff between two real ranks on this machine: python -m benchmarks.handoff

The speed is that of a whole prompt's blocks, from the order to pull them until the rank confirms them, with prefill
already over, into memory that is committed. The share is what an ordinary request waits for on a server that has just
started with the default cache: there most chunks move while later ones are computed.
"""

import argparse
import asyncio
import random
from statistics import median
from time import perf_counter
from typing import Any

import zmq

from adapter.auth import Keys
from adapter.messages import Cancel, Claim, Dispatch, GetPayload, Order, Output, Received, Reply, Returned, Submit
from adapter.roles import Stage
from adapter.sockets import dial
from adapter.wire import Decoder, encode
from adapter.work import TextWork
from benchmarks.streams import Stream, session
from router.ranks.state import RankState
from tests.processes import Baton, serve

SECRET = "a secret for this benchmark"
TRANSPORTS = {
    "shared memory": (),
    "plain TCP": ("--transport", "tcp", "--handoff-encryption", "off"),
    "TCP with CURVE": ("--transport", "tcp"),
}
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


def transfers(server: Baton, prompt: list[int], rounds: int) -> tuple[int, float]:
    """The bytes of one handoff, and its median seconds. The prefill rank has the prompt cached."""
    context, key, seconds = zmq.Context(), bytes(16), []
    sender, receiver = (Rank(context, server.ranks(role=role)[0]["address"]) for role in ("prefill", "decode"))
    for task in map(str, range(rounds)):
        sender.order(Submit(task, task, TextWork(prompt, 2), (Stage.PREFILL,), key, hands_off=True))
        sender.wait_for(Output)
        work, began = TextWork(prompt, 2, cache_salt=task), perf_counter()  # a new salt, so it pulls every block
        receiver.order(Submit(task, task, work, (Stage.DECODE,), key, sender.state.source(task)))
        size = receiver.wait_for(Received).size
        seconds.append(perf_counter() - began)
        receiver.order(Cancel(task))
    context.destroy()
    return size, median(seconds)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024, help="in the prompt")
    parser.add_argument("--requests", type=int, default=5, help="for the share")
    parser.add_argument("--transfers", type=int, default=30, help="for the speed")
    args = parser.parse_args()
    rng = random.Random(0)
    prompts = [rng.choices(range(100, 250), k=args.tokens) for _ in range(args.requests)]
    flags, env = ("--ranks", "prefill=1,decode=1", "--split", "always"), {"BATON_CLUSTER_SECRET": SECRET}
    print("| Link | MB | GB/s | Second token, ms | Handoff, ms | Share |\n|---|---|---|---|---|---|")
    for name, transport in TRANSPORTS.items():
        with serve(args.model, *flags, *transport, env=env) as server:
            second, handoff = asyncio.run(waits(server.started(), prompts))
        committed = ("--kv-blocks", args.tokens // 8 + 16, "--commit-cache")
        with serve(args.model, *flags, *transport, *committed, env=env) as server:
            size, seconds = transfers(server.started(), prompts[-1], args.transfers)
        speed = f"{size / 1e6:.1f} | {size / seconds / 1e9:.2f}"
        print(f"| {name} | {speed} | {1000 * second:.0f} | {1000 * handoff:.1f} | {handoff / second:.1%} |", flush=True)


if __name__ == "__main__":
    main()
