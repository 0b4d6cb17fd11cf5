"""Compiles what the back end would launch, for a GPU that is not there, and prints each binary as a line of JSON.

Launches go through Triton's own binding of arguments, so they are specialised just as they would be on the GPU.
Usage: python -m tests.node.kernels.gpu.compile CAPABILITY SHARED_KIB DTYPE HEAD_DIM GROUP
"""

import json
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from adapter.work import Sampling
from node.cache.kv_cache import FP8, CacheShape
from node.cache.state_cache import StateShape
from node.cache.tables import State
from node.kernels.batch import Batch
from node.kernels.gpu.backend import TritonKernels
from node.kernels.gpu.launch import Gpu
from node.kernels.interface import Convolution, ExpertStacks, Norm, Recurrence, Rotary
from node.kernels.lora import LoraShape
from node.kernels.stripe import Partial, Stripe
from node.text.sampling.device_sampler import pick_on_device
from node.weights.quantized import Method
from tests.node.kernels.caches import stale_kv_cache, stale_state_cache
from tests.node.weights.random_weights import random_weight

# Rows' lengths, a layer and a window. The first steps are like a rank's warm-up, and the rest differ from them in all
# that can differ from step to step.
WARM_UP = [([200, 1], 0, None), ([1, 1], 0, None), ([1], 0, None)]
STEPS = [*WARM_UP, ([1] * 16, 1, 16), ([1] * 300, 16, 1), ([1, 17, 1, 64], 3, 21), ([2], 2, 7)]
# Compiling is slow, so the GPUs share the schemes out: those of a layer, of experts, and of an embedding.
SCHEMES = {
    80: [(Method.FP8, 128), (Method.INT6, 16), (Method.FP4, 32)],
    90: [(Method.INT4, 128, True), (Method.FP8, 128), (Method.INT8, 32)],
    100: [(Method.INT5, 32, True), (Method.FP4, 16), (Method.FP8, 2**20)],
}


def main(capability: int, shared_memory: int, dtype: torch.dtype, head_dim: int, group: int) -> None:
    target, seen = GPUTarget("cuda", capability, 32), set()
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, grid):
        def launch(*args, **options):
            binary = kernel.warmup(*args, grid=grid, **options)
            for x in args:  # nothing runs, but torch goes on to use some results as indices
                if isinstance(x, torch.Tensor) and x.dtype == torch.int32:
                    x.zero_()
            if binary.hash not in seen:
                seen.add(binary.hash)
                facts = {"kernel": binary.name, "in_warm_up": step < len(WARM_UP), "shared": binary.metadata.shared}
                print(json.dumps(facts | {"bytes": len(binary.asm["cubin"])}))

        return launch

    kernels, hidden = (
        TritonKernels(torch.device("cpu"), dtype, Gpu(capability, 132, shared_memory)),
        2 * group * head_dim,
    )
    zeros = partial(torch.zeros, dtype=dtype)
    cache = stale_kv_cache(CacheShape(17, 2, head_dim, 16, dtype), 16)
    latents = stale_kv_cache(CacheShape(17, 1, 576, 16, dtype if capability == 100 else FP8, latent=512), 16)
    norm, head_norm = Norm(torch.ones(hidden), 1e-6), Norm(torch.ones(head_dim), 1e-6)
    rotary = Rotary(torch.zeros(256, head_dim), head_norm, head_norm)
    gate_up, down = (
        kernels.pack(zeros(2 * hidden, hidden), zeros(2 * hidden), gated=True),
        kernels.pack(zeros(hidden, hidden)),
    )
    biased = kernels.pack(zeros(5, 2 * hidden, hidden), zeros(5, 2 * hidden), gated=True)
    experts = ExpertStacks(biased, kernels.pack(zeros(5, hidden, hidden), zeros(5, hidden)))
    of_layer, of_experts, of_embedding = SCHEMES[capability]
    packed = kernels.pack(random_weight((2 * hidden, hidden), *of_layer), zeros(2 * hidden), gated=True)
    stack = kernels.pack(random_weight((5, hidden, hidden), *of_experts))
    embedding = kernels.pack(random_weight((16, hidden), *of_embedding, reordered=True))
    scaled = kernels.pack(random_weight((hidden, hidden), Method.FP8, hidden))
    adapted = replace(gate_up, lora=kernels.lora_stack(LoraShape(3, 64, hidden, (hidden, hidden), gated=True)))
    triton.JITFunction.__getitem__ = compile_only
    torch.nn.functional.scaled_mm = lambda x, *_, **__: zeros(x.shape)  # which is very slow on a CPU
    convolution = Convolution(zeros(4, hidden), zeros(hidden), silu=True)
    inputs, states = (stale_state_cache(StateShape(2, rows, hidden // 2), 1) for rows in (3, head_dim))

    for step, (lengths, layer, window) in enumerate(STEPS):
        stops = [sorted({step, step + 1, step + length} - {0}) for length in lengths]
        rows = [([0] * length, step, range(16)) for length in lengths]
        batch = Batch(rows, [[State(at, [0]) for at in row] for row in stops])
        x, key, gates, wide = (zeros(len(batch), width) for width in (hidden, 2 * head_dim, 2, 128 * 576))
        options = {"softcap": 30.0, "sinks": zeros(2 * group)} if capability == 80 else {"rotary": rotary}
        kernels.attend_into(x, key, key, x, batch, cache, layer, 0.1, window, **options)
        kernels.attend_into(wide, wide[:, :576], wide[:, :512], wide[:, : 128 * 512], batch, latents, layer, 0.1)
        if capability == 90:
            striped = Partial(Stripe(1, 3), torch.zeros(len(batch), 2 * group))
            kernels.attend_into(x, key, key, x, batch, cache, layer, 0.1, window, rotary, partial=striped)
        kernels.linear(x, gate_up, x, norm=norm)
        kernels.linear(x, down, x, add=True)
        batch.loras = [step % 3 or None] * len(lengths)
        kernels.use_loras(batch)
        kernels.linear(x, adapted, x, norm=norm)
        kernels.mix(x, experts, gates.long(), gates)
        kernels.linear(x, packed, x, add=True)
        kernels.mix(x, ExpertStacks(stack, stack), gates.long(), gates)
        kernels.embed(embedding, [0] * len(x), x)
        if capability > 80:
            kernels.linear(x, scaled, x, norm=norm)
        kernels.convolve(x, convolution, x, batch, inputs)
        kernels.recur(Recurrence(key, key, x, gates, beta=gates, normalize=True), x, batch, states)
        kernels.recur(Recurrence(key, key, x, x, rates=torch.zeros(2, head_dim, hidden // 2)), x, batch, states)
        samplings = [Sampling(0.5, top_k=9, top_p=0.5) if step % 2 else Sampling(1.0)] * min(len(lengths), 17)
        pick_on_device(torch.zeros(len(samplings), 128_256), samplings, range(len(samplings)), triton=True)


if __name__ == "__main__":
    capability, shared_kib, dtype, head_dim, group = sys.argv[1:]
    main(int(capability), int(shared_kib) * 2**10, getattr(torch, dtype), int(head_dim), int(group))
