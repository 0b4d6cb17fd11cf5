"""Launches LoRA's products. The grids depend only on the number of tokens, so one graph serves any mix of adapters."""

import torch
from torch import Tensor

from node.kernels.gpu.launch import TRITON_TYPES, rows
from node.kernels.gpu.programs import lora as programs
from node.kernels.lora import LoraRows, LoraStack, pack_bands

BAND, RANKS = 16, 16  # the least that a tensor core multiplies
INPUT_BLOCK, OUTPUT_BLOCK = 128, 128
MOST_SPLITS, SPLIT_TOKENS = 8, 256  # a step of few tokens fills the GPU only if programs share out the inputs too


def add_updates(x: Tensor, stack: LoraStack, lora_rows: LoraRows, out: Tensor) -> None:
    """out += each token's update. `out` has the outputs of all the stack's layers."""
    shape, tokens, layers = stack.shape, len(x), len(stack.shape.widths)
    if layers > 3:
        raise ValueError(f"The Triton kernels adapt at most three fused layers, not {layers}.")
    count = min(tokens, tokens // BAND + shape.slots)  # each adapter leaves at most one band partly empty
    bands = lora_rows.batch.on_device(x.device, pack_bands, lora_rows.tokens, BAND, count)
    splits = min(-(-shape.inputs // INPUT_BLOCK), MOST_SPLITS) if tokens <= SPLIT_TOKENS else 1
    low = x.new_empty(tokens, layers, splits, shape.max_rank, dtype=torch.float32)
    sizes, dot = (layers, shape.max_rank), TRITON_TYPES[stack.a.dtype]
    programs.shrink[count, layers * splits, -(-shape.max_rank // RANKS)](
        *rows(x), stack.a, stack.ranks, bands, low, splits, shape.inputs, *sizes, BAND, RANKS, INPUT_BLOCK, dot
    )
    ends = shape.starts[1:] + shape.starts[-1:] * (3 - layers)
    programs.expand[count, layers, -(-max(shape.widths) // OUTPUT_BLOCK)](
        low, stack.b, stack.ranks, stack.scales, bands, *rows(out), splits, *ends, *sizes,
        BAND, RANKS, OUTPUT_BLOCK, dot,
    )  # fmt: skip
