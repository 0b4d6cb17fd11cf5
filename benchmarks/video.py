"""The vae rank's peak memory for a video of ten times the frames, on real ranks, against diffusers' own decoding.

The VAE is Wan's, with random weights, at a width of your choice. A narrow one is the harder test, since its activations
hide less. Linux only.
"""

import argparse
import io
import json
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import diffusers
import torch
from PIL import Image

from tests.node.diffusion.modular.checkpoints import save_wan
from tests.processes import Baton, serve

MIB = 2**20


def memory(pid: object, field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / MIB


def peak_of(pid: object, run: Callable[[], float]) -> float:
    """In MiB, less what `run` returns."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    exempt = run()
    return memory(pid, "VmHWM") - exempt


def film(server: Baton, side: int, frames: int, picture: bytes | None) -> float:
    """Returns the MiB of its latents and its file."""
    videos, extras = server.client().videos, {"num_frames": frames, "num_inference_steps": 1, "seed": 0}
    reference = {"input_reference": picture} if picture else {}
    video = videos.create_and_poll(prompt="a kite", size=f"{side}x{side}", extra_body=extras, **reference)
    assert video.status == "completed", video.error
    return (latents(side, frames).nbytes + len(videos.download_content(video.id).content)) / MIB


def latents(side: int, frames: int) -> torch.Tensor:
    return torch.zeros(1, 16, frames // 4 + 1, side // 8, side // 8)


@torch.inference_mode()
def decode_whole(vae: diffusers.AutoencoderKLWan, side: int, frames: int) -> float:
    diffusers.video_processor.VideoProcessor().postprocess_video(vae.decode(latents(side, frames))[0], "pil")
    return latents(side, frames).nbytes / MIB


def measure(name: str, pid: object, run: Callable[[int, int], float], side: int, frames: int) -> None:
    run(32, 5)  # pages in the weights and the code
    idle = memory(pid, "VmRSS")
    lengths = frames, (10 * frames + 2) // 4 * 4 + 1
    short, long = (peak_of(pid, partial(run, side, length)) - idle for length in lengths)
    figures = {
        "idle MiB": idle,
        **{f"{n} frames, MiB over idle": mib for n, mib in zip(lengths, (short, long), strict=True)},
    }
    print(name, json.dumps({key: round(value, 2) for key, value in (figures | {"ratio": long / short}).items()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=128, help="of a frame, in pixels")
    parser.add_argument("--frames", type=int, default=9, help="of the short video")
    parser.add_argument("--channels", type=int, default=24, help="of the VAE's first level; Wan's own has 96")
    args = parser.parse_args()
    shape = {"base_dim": args.channels, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2}
    Image.effect_noise((args.side, args.side), 64).save(file := io.BytesIO(), "PNG")
    with tempfile.TemporaryDirectory() as scratch:
        for name, picture in (("from text", None), ("from a picture", file.getvalue())):
            folder = save_wan(Path(scratch, name.split()[-1]), image=bool(picture), **shape)
            with serve(folder, "--dtype", "float32", "--store", Path(scratch, "store")) as server:
                [rank] = server.started().ranks(role="vae")
                measure(name, rank["payload"]["pid"], partial(film, server, picture=picture), args.side, args.frames)
        vae = diffusers.AutoencoderKLWan.from_pretrained(folder / "vae")
        measure("diffusers", "self", partial(decode_whole, vae), args.side, args.frames)


if __name__ == "__main__":
    main()
