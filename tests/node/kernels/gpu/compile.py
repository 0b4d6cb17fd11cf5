"""Compiles what the back end would launch, for a GPU that is not there, and prints each binary as a line of JSON.

Launches go through Triton's own binding of arguments, so they are specialised just as they would be on the GPU.
Usage: python -m tests.node.kernels.gpu.compile CAPABILITY DTYPE HEAD_DIM GROUP
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from node.cache.kv_cache import CacheShape
from node.cache.state_cache import StateShape
from node.cache.tables import State
from node.kernels.batch import Batch
from node.kernels.gpu.backend import TritonKernels
from node.kernels.interface import Convolution, Norm, Recurrence, Rotary
from tests.node.kernels.caches import stale_kv_cache, stale_state_cache


def main(capability: int, dtype: torch.dtype, head_dim: int, group: int) -> None:
    target, seen = GPUTarget("cuda", capability, 32), set()
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, grid):
        def launch(*args, **options):
            binary = kernel.warmup(*args, grid=grid, **options)
            if binary.hash not in seen:
                seen.add(binary.hash)
                facts = {"kernel": binary.name, "step": step, "shared": binary.metadata.shared}
                print(json.dumps(facts | {"bytes": len(binary.asm["cubin"])}))

        return launch

    triton.JITFunction.__getitem__ = compile_only

    kernels, hidden = TritonKernels(torch.device("cpu"), dtype, 132), 2 * group * head_dim
    cache = stale_kv_cache(CacheShape(17, 2, head_dim, 16, dtype), 8)
    norm, head_norm = Norm(torch.ones(hidden), 1e-6), Norm(torch.ones(head_dim), 1e-6)
    gate_up = kernels.pack(torch.zeros(64, hidden), torch.zeros(64), gated=True)
    down = kernels.pack(torch.zeros(hidden, 32))
    experts = kernels.pack(torch.zeros(5, 64, hidden), torch.zeros(5, 64), gated=True)
    convolution = Convolution(torch.zeros(4, hidden), torch.zeros(hidden), silu=True)
    inputs, states = (stale_state_cache(StateShape(2, rows, hidden // 2), 1) for rows in (3, head_dim))
    sinks, rates = torch.zeros(2 * group), torch.zeros(2, head_dim, hidden // 2)
    cos_sin = torch.zeros(128, head_dim)
    # The first two steps are like a rank's warm-up. The rest differ in all that can differ from step to step.
    steps = [
        ([5, 1], 0, None),
        ([1], 0, None),
        ([1] * 16, 1, 16),
        ([1] * 300, 16, 1),
        ([1, 17, 1, 64], 3, 21),
        ([2], 2, 7),
    ]
    for step, (lengths, layer, window) in enumerate(steps):
        stops = [sorted({step, step + 1, step + length} - {0}) for length in lengths]
        rows = [([0] * length, step, range(8)) for length in lengths]
        batch = Batch(rows, [[State(at, [0]) for at in row] for row in stops])
        x, inner, qkv = (torch.zeros(len(batch), width) for width in (hidden, 32, hidden + 4 * head_dim))
        parts = qkv.split([hidden, 2 * head_dim, 2 * head_dim], dim=1)
        for rotary in (None, Rotary(cos_sin), Rotary(cos_sin, head_norm, head_norm)):
            kernels.attend_into(*parts, x, batch, cache, layer, 0.1, window, rotary)
        kernels.attend_into(*parts, x, batch, cache, layer, 0.1, window, softcap=30.0, sinks=sinks)
        kernels.linear(x, gate_up, inner, norm=norm)
        kernels.linear(inner, down, x, add=True)
        groups = torch.zeros(len(batch), 1 + step % 2, dtype=torch.int64)
        kernels.grouped_linear(x, experts, groups, torch.zeros(groups.numel(), 32))
        kernels.convolve(x, convolution, x, batch, inputs)
        key, gates = parts[1], inner[:, :2]
        kernels.recur(Recurrence(key, key, x, gates, beta=gates, normalize=True), x, batch, states)
        kernels.recur(Recurrence(key, key, x, key), x, batch, states)
        kernels.recur(Recurrence(key, key, x, x, rates=rates), x, batch, states)


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
