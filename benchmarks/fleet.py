"""One real router against many stand-in ranks, over real sockets.   python -m benchmarks.fleet [RANKS [STREAMS]]

A stand-in is a real rank core and scheduler with a cost model for a device. All of them share one process, and hand
off to each other inside it.
"""

import asyncio
import json
import os
import random
import resource
import sys
import time

import aiohttp
import psutil
import uvloop

from adapter.card import TextCard
from adapter.roles import Role
from baton.simulate.clients import MODEL
from baton.simulate.costs import Costs
from baton.simulate.run import costed_rank
from tests.processes import Baton, until
from tests.real_world import RealWorld

TOKEN_SECONDS = 6.0  # any quicker, and the stand-ins and clients outrun the one core that they share
PROMPT_TOKENS = 512
ARRIVALS_PER_SECOND = 200


async def stand_in(count):
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(1000)}, unk_token="w0"))
    card, world, addresses = TextCard(8192, 1000, tokenizer.to_str()), RealWorld(), []
    for index in range(count):
        role = Role.DECODE if index % 4 else Role.PREFILL
        costs = Costs(step_seconds=TOKEN_SECONDS if index % 4 else 0.01, block_size=64, cache_tokens=65536)
        addresses.append(world.listen(costed_rank(world, f"rank-{index:04}", role, card, costs)))
    print("ranks", ",".join(addresses), "end", flush=True)
    await asyncio.Event().wait()


def timed_router():
    """`baton router`, with stopwatches around each request's admission and placement, and around its sending too."""
    from baton.cli import app
    from router.dispatch.dispatcher import Dispatcher
    from router.runtime import RouterRuntime

    submit, flush, placed, times = RouterRuntime.submit, Dispatcher.flush, [0.0], []

    def timed_flush(dispatcher):
        outbox = flush(dispatcher)
        placed[0] = time.perf_counter()
        return outbox

    def timed_submit(runtime, requests):
        began = time.perf_counter()
        submit(runtime, requests)
        times.append((placed[0] - began, time.perf_counter() - began))

    RouterRuntime.submit, Dispatcher.flush = timed_submit, timed_flush
    app(["router", *sys.argv[2:]], standalone_mode=False)
    print("placements", json.dumps(times), "end", flush=True)


def share_of_core(pid, seconds):
    process = psutil.Process(pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds


def oldest_payload(router, samples=8):
    ages = []
    for _ in range(samples):
        time.sleep(0.37)
        ages += [rank["payload_age"] for rank in router.ranks()]
    return max(ages)


async def hold_streams(router, count):
    rng, tokens, broken = random.Random(0), [0] * count, []
    heads = [[rng.randrange(1000) for _ in range(PROMPT_TOKENS // 2)] for _ in range(50)]

    async def stream(index):
        await asyncio.sleep(index / ARRIVALS_PER_SECOND)
        prompt = rng.choice(heads) + [rng.randrange(1000) for _ in range(PROMPT_TOKENS // 2)]
        body = {"model": MODEL, "prompt": prompt, "max_tokens": 200, "stream": True}
        try:
            async with http.post(f"{router.url}/v1/completions", json=body) as reply:
                async for line in reply.content:
                    tokens[index] += line.startswith(b"data: {") and b"error" not in line
        except aiohttp.ClientError:
            pass
        broken.append(index)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        tasks = [asyncio.create_task(stream(index)) for index in range(count)]
        await asyncio.sleep(count / ARRIVALS_PER_SECOND + 2 * TOKEN_SECONDS)
        before = list(tokens)
        cpu = await asyncio.to_thread(share_of_core, router.process.pid, 2 * TOKEN_SECONDS)
        age = await asyncio.to_thread(oldest_payload, router)
        flowing = sum(now > then for now, then in zip(tokens, before, strict=True))
        memory = psutil.Process(router.process.pid).memory_info().rss / 2**20
        print(f"with streams: {flowing} of {count} flowing, {len(broken)} broken, a token each {TOKEN_SECONDS:g} s")
        print(f"  router: {cpu:.0%} of a core, oldest payload {age:.2f} s, {memory:.0f} MiB")
        for task in tasks:
            task.cancel()


def main(ranks=1000, streams=5000):
    command = (sys.executable, "-m", "benchmarks.fleet")
    with Baton("stand-in", ranks, command=command) as stand_ins:
        addresses = stand_ins.expect(r"ranks (\S+) end")[1]
        flags = ("--port", 0, "--rank", addresses, "--split", "always", "--log-level", "warning")
        with Baton("router", *flags, command=command) as router:
            router.started()
            # The router's loop gets a core to itself. ZMQ's threads, the stand-ins and the clients share the others.
            mine, *rest = psutil.Process().cpu_affinity()
            for pid in (router.process.pid, stand_ins.process.pid, os.getpid()) if rest else ():
                for thread in psutil.Process(pid).threads():
                    os.sched_setaffinity(thread.id, [mine] if thread.id == router.process.pid else rest)
            until(lambda: time.sleep(0.5) or len(router.ranks(state="ready")) == ranks, "every rank is up")
            cpu = share_of_core(router.process.pid, 5)
            print(f"polling {ranks} ranks: {cpu:.0%} of a core, oldest payload {oldest_payload(router):.2f} s")
            uvloop.run(hold_streams(router, streams))
        pairs = json.loads(router.expect(r"placements (.*) end")[1])
    for name, times in zip(("placed", "placed and sent"), map(sorted, zip(*pairs, strict=True)), strict=True):
        print(f"{name}: median {1e3 * times[len(times) // 2]:.2f} ms, p99 {1e3 * times[len(times) * 99 // 100]:.2f} ms")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if sys.argv[1:2] == ["stand-in"]:
        uvloop.run(stand_in(int(sys.argv[2])))
    elif sys.argv[1:2] == ["router"]:
        timed_router()
    else:
        main(*map(int, sys.argv[1:]))
