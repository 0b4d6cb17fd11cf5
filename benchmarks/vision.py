"""A vision model over HTTP, against transformers' `generate` in this process: python -m benchmarks.vision

`throughput`: clients each send a picture of their own at once. The peer has the same cores, in float32, and takes
them one by one and as one batch. Then a second question about each picture is timed against a first.
`gaps`: a stream's gaps between tokens, alone and while pictures arrive, for each layout of `--ranks`.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Iterator
from itertools import count, islice
from statistics import median

import aiohttp
import numpy as np
import torch
import transformers
import uvloop
from PIL import Image

from baton.bench.steal import Steal
from benchmarks.streams import Stream, session
from node.weights.locate import locate
from node.weights.processor import load_processor
from tests.node.text.vision.checkpoints import chat, picture
from tests.processes import serve

FIRST, SECOND = "Describe this picture in detail.", "Which colour is the most common in it?"
PICTURES: Iterator[Image.Image] = (picture(seed, (640, 480)) for seed in count())  # none is seen twice


async def ask(http: aiohttp.ClientSession, messages: object, tokens: int) -> float:
    """The seconds that the whole answer took."""
    body, began = (
        {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True},
        time.perf_counter(),
    )
    async with http.post("/v1/chat/completions", json=body) as reply:
        assert (await reply.json())["usage"]["completion_tokens"] == tokens
    return time.perf_counter() - began


async def ask_together(url: str, images: list[Image.Image], tokens: int) -> float:
    conversations = [chat([image, FIRST]) for image in images]
    async with session(url) as http:
        return max(await asyncio.gather(*(ask(http, messages, tokens) for messages in conversations)))


async def first_tokens(url: str, image: Image.Image) -> list[float]:
    async with session(url) as http:
        return [await ask(http, chat([image, question]), 1) for question in (FIRST, SECOND)]


def throughput(options: argparse.Namespace, flags: list[str]) -> None:
    folder = locate(options.model, None, with_code=False).folder
    processor = load_processor(folder, remote=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": FIRST}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def generate(images: list[Image.Image], tokens: int) -> float:
        began = time.perf_counter()
        given = {"images": [[image] for image in images], "text": [text] * len(images)}
        inputs = processor(**given, return_tensors="pt", **options.processor)
        model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        return time.perf_counter() - began

    with serve(options.model, "--ranks", "mixed=1", *flags) as server:
        url, clients = server.started().url, options.clients
        uvloop.run(first_tokens(url, next(PICTURES))), generate([next(PICTURES)], 2)  # to warm up
        steal = Steal()
        for tokens in options.tokens:
            images = list(islice(PICTURES, clients))
            ours, batched = clients / uvloop.run(ask_together(url, images, tokens)), clients / generate(images, tokens)
            alone = 1 / median(generate([image], tokens) for image in images[:2])
            print(f"{clients} clients, {tokens} tokens each: Baton {ours:.3f} requests/s")
            print(f"  generate, one by one: {alone:.3f} ({ours / alone:.2f}x)")
            print(f"  generate, as one batch: {batched:.3f} ({ours / batched:.2f}x)", flush=True)
        pairs = [uvloop.run(first_tokens(url, image)) for image in islice(PICTURES, 3)]
        first, second = map(median, zip(*pairs, strict=True))
        print(f"first token: {first:.3f} s, and {second:.3f} s for a second question ({second / first:.3f}x)")
        print(*steal.notes())


async def watch_stream(url: str, tokens: int, *, pictures: bool) -> tuple[list[float], int]:
    """A stream's gaps, and the pictures that were answered meanwhile. Each follows the one before at once."""
    stream, answered = Stream(), 0
    async with session(url) as http:
        running = asyncio.create_task(stream.run(http, {"prompt": "Once upon a time", "max_tokens": tokens, "seed": 1}))
        while pictures and not running.done():
            await ask(http, await asyncio.to_thread(chat, [next(PICTURES), FIRST]), 1)
            answered += not running.done()
        await running
    assert stream.error is None, stream.error
    return list(np.diff(stream.times)), answered


def gaps(options: argparse.Namespace, flags: list[str]) -> None:
    for ranks in options.ranks:
        with serve(options.model, "--ranks", ranks, "--speculate", "off", *flags) as server:
            url, found = server.started().url, {}
            uvloop.run(first_tokens(url, next(PICTURES)))
            for pictures in (False, True):
                times, answered = uvloop.run(watch_stream(url, options.stream_tokens, pictures=pictures))
                found[pictures] = p99 = 1000 * np.percentile(times, 99)
                load, worst = f"beside {answered} pictures" if pictures else "alone", 1000 * max(times)
                print(f"{ranks}, {load}: median gap {1000 * median(times):.1f} ms, p99 {p99:.1f}, worst {worst:.1f}")
            print(f"  {found[True] / found[False]:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["throughput", "gaps"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    # SmolVLM's own setting scales any picture up to 2,048 pixels, and cuts it into 13 or 17 tiles. This is one tile.
    parser.add_argument("--processor", type=json.loads, default={"size": {"longest_edge": 512}})
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--tokens", type=int, nargs="+", default=[64], help="of each answer")
    parser.add_argument("--ranks", nargs="+", default=["encode=1,prefill=1,decode=1", "encode=1,mixed=1"])
    parser.add_argument("--stream-tokens", type=int, default=400)
    options, flags = parser.parse_known_args()  # the rest are for `baton serve`
    flags += "--mm-processor-kwargs", json.dumps(options.processor)
    {"throughput": throughput, "gaps": gaps}[options.part](options, flags)


if __name__ == "__main__":
    main()
