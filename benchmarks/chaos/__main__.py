"""Kills and freezes real ranks that use every feature at once, and checks every answer.

python -m benchmarks.chaos [--requests N] [FLAGS OF THE TEXT NODE]

The models are small random checkpoints of real architectures. Each distinct request is first answered by a plain,
undisturbed server. The exit code is 1 if anything failed, differed or leaked, or if a feature was never used.
"""

import argparse
import asyncio
import itertools
import random
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from benchmarks.chaos.audit import Audit
from benchmarks.chaos.faults import Saboteur
from benchmarks.chaos.load import IMAGE_EVERY, Answer, ask_all, compare, make_load
from benchmarks.streams import Stream
from tests.everything import ADAPTERS, ADMIN, Everything, Request
from tests.node.diffusion.pipelines import save_stable_diffusion, set_sampler
from tests.processes import Baton, node, router

# The cache, the slots and both tiers are too small for the load, so that each keeps evicting.
ROOM = "--kv-blocks", 128, "--max-batch", 8, "--max-loras", len(ADAPTERS) - 1
TIERS = "--kv-host-gib", 0.01, "--kv-dir-gib", 0.04


def serving(server: Baton, nodes: list[Baton]) -> Baton:
    server.key = ADMIN
    return server.started().until_ranks(sum(len(each.started().addresses) for each in nodes))


async def disturbed(url: str, load: list[Request], clients: int, saboteur: Saboteur, audit: Audit) -> list[Answer]:
    async with asyncio.TaskGroup() as group:
        background = [group.create_task(saboteur.run()), group.create_task(audit.watch())]
        answers = await ask_all(url, load, clients)
        for task in background:
            task.cancel()
    return answers


def run(folder: Path, args: argparse.Namespace, text_flags: list[str]) -> bool:
    text = Everything(folder, args.quantization)
    image = set_sampler(save_stable_diffusion(folder / "image"), "EulerAncestralDiscreteScheduler")
    image_flags = "--served-model-name", "image", "--dtype", "float32"
    weights = *text.weight_flags, "--dtype", args.dtype
    distinct = make_load(min(args.distinct, args.requests))
    load = list(itertools.islice(itertools.cycle(distinct), len(make_load(args.requests))))

    with (
        node(text.model, "mixed=1", *weights, "--speculate", "off", "--kv-blocks", 512) as text_node,
        node(image, "mixed=1", *image_flags) as image_node,
        router([text_node, image_node], *text.access_flags) as server,
    ):
        expected = asyncio.run(ask_all(serving(server, [text_node, image_node]).url, distinct, args.clients))
        assert not (errors := [answer for answer in expected if isinstance(answer, str)]), errors
        assert not server.metric("baton_retries_total"), "the undisturbed run was disturbed"

    (scratch := folder / "tmp").mkdir()
    own = {"env": {"TMPDIR": str(scratch)}}
    features = *weights, *text.proposer_flags(args.proposer), *ROOM, *TIERS, "--kv-dir", folder / "kv"
    with (
        node(text.model, "encode=1,prefill=2,decode=2", *features, *text_flags, **own) as text_node,
        node(image, "encode=1,denoise=2,vae=1", *image_flags, **own) as image_node,
        router([text_node, image_node], "--split", "always", *text.access_flags, **own) as server,
    ):
        audit = Audit(serving(server, [text_node, image_node]), text_node, image_node, scratch)
        saboteur, began, answers = Saboteur(server, args.every, random.Random(args.seed)), perf_counter(), []
        # Some things are opened on their first use, so the end is compared with the rest after the first fifth.
        for part in (load[: len(load) // 5], load[len(load) // 5 :]):
            answers += asyncio.run(disturbed(server.url, part, args.clients, saboteur, audit))
            saboteur.wake_all()
            audit.settle()
        print(f"{len(load)} requests in {perf_counter() - began:.0f} s, {len(distinct)} of them distinct")
        right = compare(answers, expected)
        saboteur.report([answer for answer in answers if isinstance(answer, Stream)])
        passed = all([right, saboteur.killed_and_froze, audit.used_everything(), audit.leaked_nothing()])
        if args.logs:
            args.logs.write_text(text_node.log + image_node.log + server.log)
        return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=1000, help=f"for text; an image follows every {IMAGE_EVERY}th")
    parser.add_argument("--distinct", type=int, default=200)
    parser.add_argument("--clients", type=int, default=20, help="for text; the decode ranks have 16 slots in all")
    parser.add_argument("--proposer", choices=["mtp", "eagle", "draft", "ngram"], default="mtp")
    parser.add_argument("--quantization", choices=["int8", "int4", "fp8"], default="int8")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="for text")
    parser.add_argument("--every", type=float, default=2.0, help="seconds from noticing a fault to the next")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, help="a file for the output of the nodes and the router")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not run(Path(folder), *parser.parse_known_args()))


if __name__ == "__main__":
    main()
