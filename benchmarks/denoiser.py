"""The memory and the time of one denoiser call: as diffusers runs it, with each quantization, and with an adapter.

    python -m benchmarks.denoiser

The model is FLUX's architecture with random bfloat16 weights. Times are CPU time on one thread.
"""

import argparse
import tempfile
import time
from pathlib import Path

import diffusers
import torch

from adapter.roles import Role
from baton.bench.rounds import in_turn
from node.diffusion.blank_inputs import blank_inputs, blank_work
from node.diffusion.packing.layers import PackedLinear
from tests.node.diffusion.adapters import adapted, kohya, write
from tests.node.diffusion.pipelines import save_flux
from tests.node.diffusion.ranks import runner


def save_model(folder: Path, heads: int) -> Path:
    """Gives the file of an adapter of rank 16, for all the linear layers of the blocks."""
    config = diffusers.FluxTransformer2DModel.load_config(save_flux(folder) / "transformer")
    sizes = {"num_attention_heads": heads, "attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}
    model = diffusers.FluxTransformer2DModel.from_config(config | sizes | {"num_single_layers": 2})
    model.bfloat16().save_pretrained(folder / "transformer")
    linears = ((path, layer) for path, layer in model.named_modules() if isinstance(layer, torch.nn.Linear))
    shapes = {path: layer.weight.shape for path, layer in linears if "blocks" in path}
    return write(folder / "lora.safetensors", kohya(shapes, rank=16))


def weight_bytes(denoiser: torch.nn.Module) -> int:
    packed = (layer.nbytes for layer in denoiser.modules() if isinstance(layer, PackedLinear))
    return sum(packed) + sum(each.nbytes for each in denoiser.parameters())


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--heads", type=int, default=8, help="of 128 channels each; FLUX.1 has 24")
    parser.add_argument("--side", type=int, default=24, help="of the image, in latent tokens")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        lora = save_model(folder := Path(scratch), arguments.heads)
        ranks = {str(each): runner(folder, Role.DENOISE, quantization=each) for each in (None, "int8", "int4", "fp8")}
        for each in (None, "int8"):
            rank = adapted(folder, lora, roles=(Role.DENOISE,), quantization=each).runners[Role.DENOISE]
            ranks[f"{each} + LoRA"], rank.packing.active.slot = rank, 0
        family = ranks["None"].pipeline.family
        inputs = blank_inputs(family, blank_work(*[arguments.side * family.token_side] * 2), rows=1)
        seconds = {name: [] for name in ranks}
        for index in range(arguments.rounds):
            for name in in_turn(list(ranks), index):
                began = time.process_time()
                ranks[name].pipeline.family.predict(*inputs)
                seconds[name].append(time.process_time() - began)
    print(f"{family.denoiser.num_parameters() / 1e6:.0f} M parameters, float32 activations")
    for name, rank in ranks.items():
        best, size = min(seconds[name]), weight_bytes(rank.pipeline.denoiser) / 2**20
        print(f"{name:12} {size:6.0f} MiB {1e3 * best:6.0f} ms  {min(seconds['None']) / best:.2f}x  {rank.summary}")


if __name__ == "__main__":
    main()
