"""The requests, their clients, and the comparison of two runs' answers."""

import asyncio
import base64
import io
import itertools
import random
from collections import Counter
from contextlib import AsyncExitStack

import aiohttp
import numpy as np
from PIL import Image

from benchmarks.streams import Stream, session
from tests.everything import TENANTS, Request, make_request
from tests.node.diffusion.pipelines import difference

IMAGE_CLIENTS = 2
IMAGE_EVERY = 10

Answer = Stream | np.ndarray | str  # a text, an image's pixels, or what went wrong


def make_load(texts: int) -> list[Request]:
    load = []
    for number in range(1, texts + 1):
        load.append(make_request(number))
        if number % IMAGE_EVERY == 0:
            rng = random.Random(number)
            body = {"model": "image", "prompt": f"scene {number}", "seed": number}
            body |= {"num_inference_steps": rng.randint(12, 30), "size": rng.choice(["64x64", "64x64", "96x64"])}
            load.append(Request(rng.choice(TENANTS), body))
    return load


async def _draw(http: aiohttp.ClientSession, body: dict) -> Answer:
    async with http.post("/v1/images/generations", json=body) as reply:
        if not reply.ok:
            return f"{reply.status} {await reply.text()}"
        return np.asarray(Image.open(io.BytesIO(base64.b64decode((await reply.json())["data"][0]["b64_json"]))))


async def ask_all(url: str, load: list[Request], clients: int) -> list[Answer]:
    writers, painters = asyncio.Semaphore(clients), asyncio.Semaphore(IMAGE_CLIENTS)

    async def ask(tenant: str, body: dict) -> Answer:
        if body["model"] == "image":
            async with painters:
                return await _draw(sessions[tenant], body)
        async with writers:
            stream = await Stream().run(sessions[tenant], body)
            return stream.error or stream

    async with AsyncExitStack() as stack:
        sessions = {tenant: await stack.enter_async_context(session(url, tenant)) for tenant in TENANTS}
        return await asyncio.gather(*itertools.starmap(ask, load))


def compare(answers: list[Answer], expected: list[Answer]) -> bool:
    failures = Counter(answer for answer in answers if isinstance(answer, str))
    pairs = list(zip(answers, itertools.cycle(expected)))
    streams = [(answer, wanted) for answer, wanted in pairs if isinstance(answer, Stream)]
    texts = [(answer.tokens, answer.text) == (wanted.tokens, wanted.text) for answer, wanted in streams]
    scores = [answer.logprobs == wanted.logprobs for answer, wanted in streams]
    images = [difference(answer, wanted) for answer, wanted in pairs if isinstance(answer, np.ndarray)]
    print(f"failed: {failures.total()} of {len(answers)}", *(f"\n  {n} x {what}" for what, n in failures.items()))
    print(f"texts equal to the undisturbed ones: {sum(texts)} of {len(texts)}")
    print(
        f"  with the same log-probabilities: {sum(scores)}; {sum(len(each.logprobs) for each, _ in streams):,} tokens"
    )
    print(f"images equal: {images.count(0)} of {len(images)}; the largest difference is {max(images, default=0)}/255")
    return not failures and all(texts) and all(scores) and max(images, default=0) <= 2
