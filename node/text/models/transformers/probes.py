"""Finds out what one of transformers' modules computes, by giving it a trial input."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from node.kernels.interface import Norm

_PROBE_WIDTH = 32
_PROJECTIONS = "gate_proj", "up_proj", "down_proj"


def _probe(*shape: int) -> Tensor:
    """Large enough to show a clamp."""
    return 20 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _gives(function: Callable[[Tensor], Tensor], x: Tensor, expected: Tensor) -> bool:
    try:
        torch.testing.assert_close(function(x.clone()), expected, rtol=1e-4, atol=1e-5)
    except Exception:  # whatever goes wrong, it is not that function
        return False
    return True


def _takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _with_children(module: nn.Module, stand_ins: Any) -> nn.Module:
    trial = copy.copy(module)
    trial._modules = module._modules | stand_ins
    return trial


def is_linear(module: nn.Module) -> bool:
    if type(module) in (nn.Linear, Conv1D):
        return True
    if not isinstance(module, nn.Linear) or not _takes_one_tensor(module) or any(module.children()):
        return False
    trial, (weight, x) = copy.copy(module), _probe(2, 3, _PROBE_WIDTH).round()  # whole numbers sum exactly
    small: Any = {"weight": weight, "bias": None if module.bias is None else weight[:, 0]}
    trial._parameters = small
    return _gives(trial.forward, x, functional.linear(x, **small))


def can_split(module: nn.Module, styles: dict[str, str]) -> bool:
    """False for an MLP whose activation looks across its channels, since a worker would see only its own.

    `styles` is the tensor-parallel plan of its children. Attention takes more arguments, and is split by heads.
    """
    if not _takes_one_tensor(module) or "colwise" not in styles.values():
        return True
    stand_ins = {name: lambda x: x for name, style in styles.items() if style in ("colwise", "rowwise")}
    forward, x = _with_children(module, stand_ins).forward, _probe(1, 2, _PROBE_WIDTH).abs()
    return _gives(
        lambda x: torch.cat([forward(half) for half in x.chunk(2, -1)], -1) / forward(x), x, torch.ones_like(x)
    )


def is_silu_gate(activation: Any, width: int) -> bool:
    x = _probe(2, width)
    return _gives(activation, x, functional.silu(x[:, : width // 2]) * x[:, width // 2 :])


def is_gated_mlp(module: nn.Module) -> bool:
    """Whether it computes down(silu(gate(x)) * up(x)). A copy with other projections shows it."""
    has_projections = all(type(getattr(module, name, None)) is nn.Linear for name in _PROJECTIONS)
    if not (has_projections and _takes_one_tensor(module)):
        return False
    if any(not name.startswith(_PROJECTIONS) for name, _ in module.named_parameters()):
        return False
    stand_ins = {"gate_proj": lambda x: x.flip(-1), "up_proj": lambda x: x + 1, "down_proj": lambda x: 2 * x - 1}
    trial, x = _with_children(module, stand_ins), _probe(1, 2, _PROBE_WIDTH)
    return _gives(trial.forward, x, 2 * functional.silu(x.flip(-1)) * (x + 1) - 1)


def linear_then_gelu(module: nn.Module) -> tuple[str, str] | None:
    """The names of a linear layer and of a GELU that alone reads its output, so that the layer could apply it too."""
    x, children = _probe(1, 2, _PROBE_WIDTH) / 10, dict(module.named_children())
    linears = [name for name, child in children.items() if type(child) is nn.Linear]
    simple = {name: child for name, child in children.items() if not any(True for _ in child.parameters())}
    gelus = [name for name, child in simple.items() if _gives(child, x, functional.gelu(x))]
    if not linears or len(gelus) != 1 or len(linears) + len(simple) < len(children) or not _takes_one_tensor(module):
        return None
    others = dict.fromkeys(linears, lambda x: 2 * x - 1)
    apart = _with_children(module, others | {linears[0]: lambda x: x + 1})
    fused = _with_children(module, others | {linears[0]: lambda x: functional.gelu(x + 1), gelus[0]: lambda x: x})
    same = _gives(lambda x: (fused.forward(x) - apart.forward(x)).abs().max(), x, torch.tensor(0.0))
    return (linears[0], gelus[0]) if same else None


def as_rms_norm(module: Any, *, gated: bool) -> Norm | None:
    """Some families multiply by their weight, and some by one more. A gated one then multiplies by silu(gate)."""
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(weight, nn.Parameter) or weight.dim() != 1 or not eps:
        return None
    _, *others = inspect.signature(module.forward).parameters.values()
    if [(each.name, each.default) for each in others] != [("gate", inspect.Parameter.empty)] * gated:
        return None
    x = _probe(1, 2, len(weight)) * torch.tensor([[1.0], [eps**0.5]])  # the second row is small enough to show eps
    gate = _probe(*x.shape).flip(-1)
    trial = copy.copy(module)
    trial._parameters = {name: each if each is None else each.float() for name, each in module._parameters.items()}
    function, factor = (partial(trial, gate=gate), functional.silu(gate)) if gated else (trial, 1)
    for scale in (trial.weight.detach(), trial.weight + 1):
        if _gives(function, x, functional.rms_norm(x, scale.shape, scale, eps) * factor):
            return Norm(scale, eps)
    return None
