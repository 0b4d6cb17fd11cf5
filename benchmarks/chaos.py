"""Kills and freezes real ranks under text and image load, and checks every answer: python -m benchmarks.chaos

The models are small random checkpoints of real architectures, in float32, unless others are named. Each distinct
request is first answered by the undisturbed cluster. The exit code is 1 if anything failed, differed or leaked.
"""

import argparse
import asyncio
import base64
import io
import itertools
import random
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import psutil
from PIL import Image

from benchmarks.streams import Stream, session
from tests.node.diffusion.pipelines import difference, save_stable_diffusion, set_sampler
from tests.node.text.checkpoints import make_checkpoint
from tests.processes import Baton, node, router

RANKS = {"text": "prefill=2,decode=2", "image": "encode=1,denoise=2,vae=1"}
CLIENTS = {"text": 8, "image": 3}
IMAGE_EVERY = 10
WAKE_SECONDS = 5  # half of the frozen ranks wake after their work has moved; the engine replaces the others

Body = dict[str, Any]


class Fault(NamedTuple):
    kind: str
    role: str
    time: float


def make_request(number: int) -> Body:
    rng = random.Random(number)
    if number % IMAGE_EVERY == 0:
        steps, size = rng.randint(12, 30), rng.choice(["64x64", "64x64", "96x64"])
        return {
            "model": "image",
            "prompt": f"scene {number}",
            "seed": number,
            "num_inference_steps": steps,
            "size": size,
        }
    head = random.Random(number % 4).choices(range(100, 250), k=128)  # so that prefixes are shared
    prompt = head + rng.choices(range(100, 250), k=rng.randint(1, 300))
    sampling = {"seed": number, "temperature": rng.choice([0, 1]), "repetition_penalty": rng.choice([1, 1.2])}
    return {"model": "text", "prompt": prompt, "max_tokens": rng.randint(100, 400), **sampling}


async def ask(http: aiohttp.ClientSession, body: Body) -> Stream | np.ndarray | str:
    """A stream, an image's pixels, or what went wrong."""
    if body["model"] == "text":
        stream = await Stream().run(http, body)
        return stream.error or stream
    async with http.post("/v1/images/generations", json=body) as reply:
        if not reply.ok:
            return f"{reply.status} {await reply.text()}"
        return np.asarray(Image.open(io.BytesIO(base64.b64decode((await reply.json())["data"][0]["b64_json"]))))


async def ask_all(http: aiohttp.ClientSession, bodies: list[Body]) -> list[Any]:
    gates = {model: asyncio.Semaphore(clients) for model, clients in CLIENTS.items()}

    async def in_turn(body: Body) -> Any:
        async with gates[body["model"]]:
            return await ask(http, body)

    return await asyncio.gather(*map(in_turn, bodies))


async def disturb(server: Baton, seconds: float, rng: random.Random, faults: list[Fault]) -> None:
    """Kills or freezes a busy rank. Skips a role that already lacks a rank, so that no pause includes a restart."""
    while True:
        await asyncio.sleep(seconds)
        ranks = await asyncio.to_thread(server.ranks)
        short = {rank["role"] if rank["model"] == "text" else "image" for rank in ranks if rank["state"] != "ready"}
        if busy := [rank for rank in ranks if rank["in_flight"] and not short & {rank["role"], rank["model"]}]:
            (rank,), kind = rng.choices(busy, [rank["in_flight"] for rank in busy]), rng.choice(["kill", "freeze"])
            process = psutil.Process(rank["pid"])
            process.kill() if kind == "kill" else process.suspend()
            faults.append(Fault(kind, rank["role"], perf_counter()))
            if kind == "freeze" and rng.random() < 0.5:
                asyncio.get_running_loop().call_later(WAKE_SECONDS, wake, process)
            while await asyncio.to_thread(server.ranks, pid=process.pid, state="ready"):
                await asyncio.sleep(0.1)  # until the router has noticed, so that each pause has one cause


def wake(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.resume()


async def sample_memory(server: Baton, nodes: list[Baton], samples: list[list[float]]) -> None:
    """Resident MB of the router, of the engines together, and of each node's largest rank."""
    while True:
        with suppress(psutil.NoSuchProcess, ValueError):
            sizes = [[each.memory_info().rss / 1e6 for each in command.family()] for command in (server, *nodes)]
            samples.append([sizes[0][0], sum(size[0] for size in sizes[1:]), *(max(size[1:]) for size in sizes[1:])])
        await asyncio.sleep(1)


def pause_after(fault: Fault, streams: list[Stream]) -> float:
    """The longest gap between two tokens, among those that were open when the fault struck or opened just after."""
    running = (stream.times for stream in streams if stream.times[0] < fault.time < stream.times[-1])
    gaps = (gap for times in running for gap in itertools.pairwise(times))
    return max((end - start for start, end in gaps if start < fault.time + 0.2 and end > fault.time), default=0.0)


def compare(answers: list[Any], expected: list[Any]) -> bool:
    failures = Counter(answer for answer in answers if isinstance(answer, str))
    pairs = list(zip(answers, itertools.cycle(expected)))
    texts = [answer.tokens == wanted.tokens for answer, wanted in pairs if isinstance(answer, Stream)]
    images = [difference(answer, wanted) for answer, wanted in pairs if isinstance(answer, np.ndarray)]
    print(f"failed: {failures.total()} of {len(answers)}", *(f"\n  {n} x {what}" for what, n in failures.items()))
    print(f"texts equal to the undisturbed ones: {sum(texts)} of {len(texts)}")
    print(f"images equal: {images.count(0)} of {len(images)}; the largest difference is {max(images, default=0)}/255")
    return not failures and all(texts) and max(images, default=0) <= 2


def report(faults: list[Fault], streams: list[Stream], memory: list[list[float]]) -> None:
    counts = Counter(f"{fault.kind} {fault.role}" for fault in faults)
    print(f"faults: {len(faults)} ({', '.join(f'{count} {name}' for name, count in sorted(counts.items()))})")
    pauses = defaultdict(list)
    for fault in faults:
        if fault.role == "decode" and (pause := pause_after(fault, streams)):
            pauses[fault.kind].append(pause)
    for kind, seconds in pauses.items():
        print(f"longest pause after a decode {kind}: median {median(seconds):.2f} s, worst {max(seconds):.2f} s")
    print("resident MB, as the median of each fifth of the run:")
    for name, series in zip(("router", "engines", "text rank", "image rank"), np.array(memory).T, strict=True):
        print(f"  {name:11}", *(f"{np.median(part):6.0f}" for part in np.array_split(series, 5)))


async def run(server: Baton, nodes: list[Baton], args: argparse.Namespace) -> bool:
    bodies = [make_request(number) for number in range(min(args.distinct, args.requests))]
    faults: list[Fault] = []
    memory: list[list[float]] = []
    async with session(server.url) as http:
        expected = await ask_all(http, bodies)
        assert not (errors := [answer for answer in expected if isinstance(answer, str)]), errors
        assert not server.metric("baton_retries_total"), "the undisturbed run was disturbed"
        began, rng = perf_counter(), random.Random(args.seed)
        background = asyncio.gather(disturb(server, args.every, rng, faults), sample_memory(server, nodes, memory))
        answers = await ask_all(http, list(itertools.islice(itertools.cycle(bodies), args.requests)))
        if background.done():
            background.result()
        background.cancel()
        await asyncio.gather(background, return_exceptions=True)
    print(f"{args.requests} requests in {perf_counter() - began:.0f} s, {len(bodies)} of them distinct")
    right = compare(answers, expected)
    print(f"attempts made again: {server.metric('baton_retries_total'):.0f}")
    report(faults, [answer for answer in answers if isinstance(answer, Stream)], memory)

    await asyncio.sleep(WAKE_SECONDS)
    ranks = server.until_ranks(sum(len(each.addresses) for each in nodes)).ranks()
    blocks = sum(rank["payload"]["max_block_num"] - rank["payload"]["block_num"] for rank in ranks)
    tasks = sum(rank["in_flight"] + rank["payload"]["running_request_num"] for rank in ranks)
    print(f"leaked: {blocks} blocks, {tasks} requests")
    return right and not blocks and not tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help=f"one in {IMAGE_EVERY} is an image")
    parser.add_argument("--distinct", type=int, default=200)
    parser.add_argument("--every", type=float, default=2.0, help="seconds from noticing a fault to the next")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--text-model")
    parser.add_argument("--image-model")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text = args.text_model or make_checkpoint(Path(folder, "text"), max_position_embeddings=1024)
        image = args.image_model or set_sampler(
            save_stable_diffusion(Path(folder, "image")), "EulerAncestralDiscreteScheduler"
        )
        flags = ("--dtype", "float32", "--kv-blocks", 512, "--served-model-name")
        with (
            node(text, RANKS["text"], *flags, "text") as text_node,
            node(image, RANKS["image"], *flags, "image") as image_node,
            router([text_node, image_node], "--split", "always") as server,
        ):
            nodes = [text_node.started(), image_node.started()]
            server.started().until_ranks(sum(len(each.addresses) for each in nodes))
            sys.exit(not asyncio.run(run(server, nodes, args)))


if __name__ == "__main__":
    main()
