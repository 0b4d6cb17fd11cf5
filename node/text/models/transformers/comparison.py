"""Checks at start-up that a model computes with Baton's layers what it does with its own."""

import torch
from torch import Tensor

from node.text.models.execution import Execution
from node.text.models.transformers.definition import Unsupported
from node.weights.quantized import Method

_TOKENS = 12


def trial_tokens(below: int, context_length: int) -> list[int]:
    """Scattered over the common tokens, which are the well-trained ones."""
    return [(7919 * index + 13) % min(below, 10_000) for index in range(min(_TOKENS, context_length))]


def compare(ours: Tensor, own: Tensor, model: Execution, where: str) -> None:
    """Raises `Unsupported` unless the rows are equal but for the model's rounding."""
    # The median ignores the odd token for which rounding picks another expert.
    error = ((ours.float() - own).norm(dim=1) / own.float().norm(dim=1).clamp_min(1e-12)).median().item()
    # Quantized layers round their inputs, which magnifies any small difference. A GPU's FP8 is the coarsest.
    rounding = 0.25 if Method.FP8 in model.methods and model.kernels.device.type == "cuda" else 0.1
    if not error <= (1e-3 if model.dtype == torch.float32 and not model.methods else rounding):
        exact = "--dtype float32" * (model.dtype != torch.float32), "--kernels torch" * bool(model.methods)
        hint = f"; if rounding is the cause, {' '.join(filter(None, exact))} will pass" if any(exact) else ""
        raise Unsupported(f"{where} its outputs differ from its own by {error:.1%}{hint}")
