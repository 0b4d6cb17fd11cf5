"""Puts Baton's mixture of experts into a module that offers transformers' ExpertsInterface."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from node.kernels.interface import ExpertStacks
from node.linear.packer import Packer
from node.text.layers.experts import Experts
from node.text.layers.linear import Linear
from node.text.layers.part import Part
from node.text.models.transformers import probes
from node.text.models.transformers.deferred import read, read_dense
from node.text.models.transformers.definition import Unsupported
from node.text.models.transformers.packed_weight import PackedWeight, set_weight
from node.weights.quantized import Weight, copied, join_stacks, map_rows, narrowed
from node.weights.rounding import cut_inputs

_LOTS = 8  # a worker that keeps only some channels of its experts reads them in so many lots, and cuts each at once


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "has_gate")


def linear_routers(trunk: nn.Module) -> set[nn.Module]:
    """The linear layers beside a stack of experts that give a score for each."""
    return {
        module
        for block in trunk.modules()
        for experts in block.children()
        if is_experts(experts)
        for module in block.modules()
        if isinstance(module, nn.Linear) and module.out_features == len(experts.get_parameter("down_proj"))
    }


def swap_experts(module: Any, parent: nn.Module, packer: Packer, part: Part) -> int:
    """Gives the number of experts, of which the worker may hold only some."""
    experts = module.forward = _pack(module, packer, part)
    # A router multiplies by a weight of its own. torch's product would round differently in each size of batch,
    # which matters on a CPU. In 16 bits it stays, since some routers ask for float32.
    if packer.kernels.activation_dtype == torch.float32:
        for router in parent.children():
            weight = getattr(router, "weight", None)
            if type(router) is not nn.Linear and isinstance(weight, Tensor) and weight.shape[:-1] == (experts.count,):
                set_weight(router, PackedWeight(Linear(packer.kernels, packer.unchanged(read(weight)))))
    return experts.count


def _pack(module: Any, packer: Packer, part: Part) -> Experts:
    post_norm = module._apply_post_expert_norm if module.has_post_expert_norm else None
    if post_norm and part.sharding.ep < (tp := part.sharding.tp):
        raise Unsupported(f"it normalizes each expert's output, so experts must stay whole; use --ep {tp}")
    name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = (_take(module, each) for each in (name, "down_proj"))
    up, down = (up.mT, down.mT) if module.is_transposed else (up, down)
    count, _, width = down.shape
    held, channels = part.experts(count), part.expert_channels(width)

    def own_rows(stack: Tensor) -> Tensor:
        halves = (2, width) if module.has_gate and module.is_concatenated else (1, width)
        by_channel: Tensor = stack.unflatten(1, (*halves, -1))
        return narrowed(by_channel, channels, 2).flatten(1, 3)

    def own_part(stack: Tensor, cut: Callable[[Weight], Weight]) -> Weight:
        if len(channels) == width:
            return cut(read(stack, held))
        step = -(-len(held) // _LOTS)
        return join_stacks([copied(cut(read(stack, held[at : at + step]))) for at in range(0, len(held), step)])

    # Copies, since a view would keep the file mapped for as long as a failed probe's traceback keeps this frame.
    up_bias = own_rows(read_dense(_take(module, f"{name}_bias"), held).clone()) if module.has_bias else None
    down_bias = read_dense(_take(module, "down_proj_bias"), held).clone() if module.has_bias else None
    down_bias = None if channels.start else down_bias  # the workers' sum must count it once
    activation = module._apply_gate if module.has_gate else module.act_fn
    gated = module.has_gate and probes.is_silu_gate(activation, 2 * width)
    packed_up = packer.layer(own_part(up, partial(map_rows, change=own_rows)), up_bias, gated=gated)
    packed_down = packer.layer(own_part(down, lambda weight: cut_inputs(packer.rounded(weight), channels)), down_bias)
    stacks = ExpertStacks(packed_up, packed_down, None if gated else activation, post_norm, held.start)
    return Experts(packer.kernels, part, stacks, count)


def _take(module: nn.Module, name: str) -> Tensor:
    tensor: Tensor = getattr(module, name)
    delattr(module, name)
    return tensor
