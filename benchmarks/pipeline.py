"""Counts how many of a --pp rank's stages work at once in decode, with one step in flight and with one for each stage.

The server, its workers and gloo are real. Each stage's device is SIMULATED: it sleeps for as long as its share of a
step would take, so that stages can overlap on a machine with few cores.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.streams import Stream, session
from tests.node.text.checkpoints import make_checkpoint
from tests.processes import serve

SIMULATED_DEVICE = """
import sys, time
if "node.rank" in sys.orig_argv:
    from node.text.models.decoder import Decoder
    from node.text.runner import TextRunner
    from node.text.scheduler import TextScheduler

    forward, start = Decoder.forward, TextScheduler.__init__

    def slow_forward(self, batch, cache, wanted):
        began, hidden = time.monotonic(), forward(self, batch, cache, wanted)
        seconds = ({fixed} + {per_token} * len(batch)) / self.part.sharding.pp
        time.sleep(max(began + seconds - time.monotonic(), 0))
        with open({log!r}, "a") as log:
            print(began, time.monotonic(), len(batch) * self.part.first, int(batch.prefills), file=log)
        return hidden

    Decoder.forward = slow_forward
    if {serial}:
        TextRunner.max_in_flight = 1
        TextScheduler.__init__ = lambda self, *arguments: start(self, *arguments[:6])
"""


async def decode(url: str, streams: int, tokens: int) -> None:
    async with session(url) as http:
        bodies = ({"model": "tiny", "prompt": [3, 4 + seed], "max_tokens": tokens} for seed in range(streams))
        for stream in await asyncio.gather(*(Stream().run(http, body) for body in bodies)):
            assert len(stream.tokens) == tokens, stream.error


def measure(root: Path, stages: int, serial: bool, arguments: argparse.Namespace) -> tuple[float, float]:
    """Tokens per second, and the mean number of stages at work, from the last prompt on."""
    log, costs = root / f"{stages}-{serial}.log", {"fixed": arguments.fixed, "per_token": arguments.per_token}
    (root / "sitecustomize.py").write_text(SIMULATED_DEVICE.format(log=str(log), serial=serial, **costs))
    flags = ("--served-model-name", "tiny", "--ranks", "mixed=1", "--pp", stages, "--speculate", "off")
    with serve(root / "model", *flags, env={"PYTHONPATH": f"{root}:{Path.cwd()}"}) as server:
        asyncio.run(decode(server.started().url, arguments.streams, arguments.tokens))
    calls = np.loadtxt(log)
    began, ended, tokens, _ = calls[calls[:, 0] > calls[calls[:, 3] > 0, 1].max()].T
    seconds = ended.max() - began.min()
    return tokens.sum() / seconds, (ended - began).sum() / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pp", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=40, help="of each stream")
    parser.add_argument("--fixed", type=float, default=0.06, help="seconds of a step through the whole model")
    parser.add_argument("--per-token", type=float, default=0.003, help="seconds that each of its tokens adds")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        make_checkpoint((root := Path(folder)) / "model", num_hidden_layers=max(arguments.pp))
        for stages in arguments.pp:
            (slow, one), (fast, many) = (measure(root, stages, serial, arguments) for serial in (True, False))
            whole, part = (arguments.fixed + arguments.per_token * arguments.streams / n for n in (1, stages))
            print(
                f"--pp {stages}, simulated devices: {one:.2f} -> {many:.2f} stages at work, {slow:.0f} -> {fast:.0f} "
                f"tokens/s, {fast / slow:.2f}x of a possible {whole / part:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
