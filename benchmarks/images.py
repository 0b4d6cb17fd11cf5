"""Images per second through `baton serve` in each layout, against diffusers called for one image at a time.

    python -m benchmarks.images

The model is a small Stable Diffusion with random weights and 16x16 latents. Baton's times include HTTP and PNG.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from random import Random
from statistics import median

import diffusers
import torch
import transformers
import uvloop

from baton.bench.arrivals import closed_loop
from baton.bench.calls import ImageCall
from baton.bench.client import Client, connect
from baton.bench.plan import Plan
from baton.bench.rounds import in_turn
from baton.bench.workloads import image_calls
from benchmarks.footprint import show
from node.diffusion.precision import choose_dtype
from tests.node.diffusion.pipelines import save_stable_diffusion
from tests.processes import serve

LAYOUTS = ["mixed=1", "mixed=2", "encode=1,denoise=1,vae=1", "encode=1,denoise=2,vae=1"]
GUIDANCE = 7.5  # the pipeline's default, and so Baton's


def save_model(folder: Path, width: int) -> None:
    """The tests' pipeline, with a wider and deeper UNet."""
    save_stable_diffusion(folder)
    config = diffusers.UNet2DConditionModel.load_config(folder / "unet")
    sizes = {"block_out_channels": (width, 2 * width), "layers_per_block": 2, "attention_head_dim": 8}
    diffusers.UNet2DConditionModel.from_config(config | sizes).save_pretrained(folder / "unet")


def diffusers_seconds(pipeline: diffusers.DiffusionPipeline, calls: list[ImageCall], batch: int = 1) -> float:
    began = time.perf_counter()
    for call in calls:
        generator = torch.Generator().manual_seed(call.seed)
        pipeline([call.prompt] * batch, num_inference_steps=call.steps, guidance_scale=GUIDANCE, generator=generator)
    return time.perf_counter() - began


async def baton_seconds(url: str, calls: list[ImageCall], clients: int) -> float:
    async with connect() as http:
        began = time.perf_counter()
        for outcome in await closed_loop(Client(http, url, "small"), calls, clients):
            if outcome.error:
                sys.exit(f"A request failed: {outcome.error}")
        return time.perf_counter() - began


def fastest_threads(pipeline: diffusers.DiffusionPipeline, call: ImageCall) -> int:
    """So small a model may run faster on one thread."""

    def seconds(threads: int) -> float:
        torch.set_num_threads(threads)
        return min(diffusers_seconds(pipeline, [call]) for _ in range(3))

    return min({1, torch.get_num_threads()}, key=seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS, metavar="RANKS")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--width", type=int, default=24, help="channels of the UNet's first level")
    parser.add_argument("--steps", type=int, nargs="+", default=[4, 6, 8, 12])
    parser.add_argument("--requests", type=int, default=24, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    dtype = choose_dtype(arguments.dtype, torch.device("cpu"), torch.bfloat16)
    plan = Plan(requests=arguments.requests, image_steps=tuple(arguments.steps))

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_model(folder, arguments.width)
        pipeline = diffusers.StableDiffusionPipeline.from_pretrained(folder, dtype=dtype, safety_checker=None)
        pipeline.set_progress_bar_config(disable=True)
        sample = ImageCall("a lighthouse", max(arguments.steps), 0, "auto")
        torch.set_num_threads(fastest_threads(pipeline, sample))
        alone, batched = (min(diffusers_seconds(pipeline, [sample], batch) for _ in range(2)) for batch in (1, 8))
        print(
            f"{dtype}, a UNet of {pipeline.unet.num_parameters() / 1e6:.1f} M parameters. diffusers is fastest on "
            f"{torch.get_num_threads()} thread(s), where a batch of eight gives it {8 * alone / batched:.2f} times "
            "the images per second."
        )

        urls = {}
        flags = "--served-model-name", "small", "--devices", "cpu", "--dtype", str(dtype).removeprefix("torch.")
        for layout in arguments.layouts:  # one at a time, since a rank times itself as it starts
            server = stack.enter_context(serve(folder, "--ranks", layout, *flags)).started()
            urls[layout] = server.until_ranks(len(server.ranks())).url
            # The first call with each batch size builds its kernels.
            uvloop.run(baton_seconds(server.url, image_calls(plan, Random())[:16], 8))
            print(f"{layout} is ready", file=sys.stderr)

        def seconds(name: str, calls: list[ImageCall], clients: int) -> float:
            if name in urls:
                return uvloop.run(baton_seconds(urls[name], calls, clients))
            return diffusers_seconds(pipeline, calls)

        names, rates, singles = [*urls, "diffusers"], defaultdict(list), defaultdict(list)
        for index in range(arguments.rounds):
            calls = image_calls(plan, Random())
            # Each takes a prompt of its own, lest its embedding be cached.
            lone = [ImageCall(f"{call.prompt} alone", sample.steps, call.seed, "auto") for call in calls[:2]]
            for name in in_turn(names, index):
                rates[name].append(len(calls) / seconds(name, calls, 8))
                singles[name].append(1e3 * seconds(name, lone, 1) / len(lone))
                print(f"{name}: {rates[name][-1]:.2f} images/s, alone {singles[name][-1]:.0f} ms", file=sys.stderr)

    columns = {"images/s, 8 clients": rates, f"one image of {sample.steps} steps (ms)": singles}
    for layout in urls:
        pair = [layout, "diffusers"]
        show({figure: {name: median(values[name]) for name in pair} for figure, values in columns.items()}, pair)


if __name__ == "__main__":
    main()
