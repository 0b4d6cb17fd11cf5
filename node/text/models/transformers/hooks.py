"""Catches the places in transformers' models where tokens meet: attention, short convolutions and recurrences.

Attention has an interface. The others are functions that each family's module defines under the same names, and that
are wrapped here. Outside a `Pass`, they do what they always did.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import ACT2FN

from node.cache.state_cache import StateShape
from node.kernels.interface import Convolution, Recurrence, as_rows
from node.text.layers import recurrent
from node.text.layers.attention import Latent
from node.text.models.transformers.definition import Unsupported

_NAME = "baton"
_EXTRAS = {"position_bias": "a position bias", "alibi": "ALiBi"}
_KNOWN_TENSORS = "position_ids", "cache_position", "s_aux"  # any other would change the result


class Pass(ABC):
    """One forward pass, with the batch's rows end to end as one sequence. Only these methods tell the rows apart.

    Not every model hands extra arguments down to its layers, so the hooks find the pass in `_current`.
    """

    causal = True  # the attention that it computes

    def run(self, model: Any, tokens: Tensor, positions: Tensor, mask: Tensor | None, **more: Any) -> Any:
        """`tokens` are ids, or else [tokens, hidden size] in place of their embeddings. Positions may have axes."""
        more["input_ids" if tokens.dim() == 1 else "inputs_embeds"] = tokens[None]
        with self.entered():
            return model(position_ids=positions.unsqueeze(-2), attention_mask=mask, use_cache=False, **more)

    @contextmanager
    def entered(self) -> Iterator[None]:
        entered = _current.set(self)
        try:
            yield
        finally:
            _current.reset(entered)

    def make_mask(self, window: int | None, sees: Callable[..., Tensor]) -> Tensor:
        """For a model that was given no mask, or that ignores it."""
        return torch.zeros(1, 1, 1, 1)

    def attend_heads(
        self, query: Tensor, key: Tensor, value: Tensor, latent: Latent | None, options: dict[str, Any]
    ) -> Tensor:
        """Takes and gives heads as the model has them, and has `attend` work on them as the cache does."""
        width = value.shape[2]
        if latent:
            return latent.expand(self.attend(latent.absorb(query), key, value, width, options))
        if width < key.shape[2]:  # a page has one width for both
            return self.attend(query, key, functional.pad(value, (0, key.shape[2] - width)), 0, options)[..., :width]
        return self.attend(query, key, value, 0, options)

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, latent: int, options: dict[str, Any]) -> Tensor:
        """Tensors are [tokens, heads, channels]. `options` has the scale, the mask and what else the model gave."""

    @abstractmethod
    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor: ...

    @abstractmethod
    def recur(self, inputs: Recurrence, shape: StateShape) -> Tensor: ...


_current: ContextVar[Pass] = ContextVar("pass")


def install_hooks(trunk: Any) -> None:
    """From here on, the trunk runs only in a `Pass`."""
    for module in {sys.modules[type(each).__module__] for each in trunk.modules()}:
        for name, ours in _RECURRENT.items():
            if (theirs := getattr(module, name, None)) and getattr(theirs, "func", None) is not _either:
                setattr(module, name, partial(_either, ours, theirs))
    trunk.set_attn_implementation(_NAME)


def keep_latent(module: Any, latent: Latent | None) -> None:
    """Has a latent attention module hand on its compressed keys, where it would have expanded them."""
    module.latent = latent
    module.expand_kv = partial(_either, _unexpanded, module.expand_kv)


def _either(ours: Callable[..., Any], theirs: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return (theirs if _current.get(None) is None else ours)(*arguments, **options)


def _unexpanded(latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([latent, rotated], dim=-1), latent


def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Tensor:
    return _current.get().make_mask(local_size, mask_function)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, channels], and gives [1, tokens, heads, channels]."""
    for name, option in options.items():
        if (name in _EXTRAS and option is not None) or (isinstance(option, Tensor) and name not in _KNOWN_TENSORS):
            raise Unsupported(f"its attention uses {_EXTRAS.get(name, name)}")
    if _current.get().causal and (options.get("is_causal") is False or not getattr(module, "is_causal", True)):
        raise Unsupported("its attention is bidirectional")
    options |= {"mask": attention_mask, "scaling": options.get("scaling") or query.shape[3] ** -0.5}
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    return _current.get().attend_heads(query, key, value, getattr(module, "latent", None), options)[None], None


# The functions below take and give what transformers' own do. Their arguments have a batch of one in front.


def _convolution(
    conv1d: Any, x: Tensor, cache: None, layer_idx: int, activation: str | None = None, **_: Any
) -> Tensor:
    silu = activation in ("silu", "swish")
    convolution = Convolution(conv1d.weight[:, 0].T.contiguous(), conv1d.bias, silu)
    out = _current.get().convolve(as_rows(x[0].T, x.shape[1]), convolution).T[None]
    return out if silu or activation is None else ACT2FN[activation](out)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    inputs = recurrent.delta_rule(query[0], key[0], value[0], g[0], beta[0], normalize=use_qk_l2norm_in_kernel)
    return _current.get().recur(*inputs).view(value.shape), None


def _mamba2(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, *, dt_bias: Tensor | None = None,
    dt_softplus: bool = False, dt_limit: tuple[float, float] = (0.0, torch.inf), **_: Any,
) -> Tensor:  # fmt: skip
    step = _step(dt[0], dt_bias, dt_softplus).clamp(*dt_limit)
    out = _current.get().recur(*recurrent.mamba2(x[0], step, A, B[0], C[0])).view(x.shape)
    return out if D is None else out + D[:, None] * x


def _mamba(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, z: Tensor | None = None,
    delta_bias: Tensor | None = None, delta_softplus: bool = False, **_: Any,
) -> Tensor:  # fmt: skip
    step = _step(dt[0].T, delta_bias, delta_softplus)
    out = _current.get().recur(*recurrent.mamba(x[0].T, step, A, B[0].T, C[0].T))
    out = out if D is None else out + D * x[0].T
    return (out if z is None else out * functional.silu(z[0].T)).T[None]


def _step(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt.float() if bias is None else dt.float() + bias
    return functional.softplus(dt) if softplus else dt


_RECURRENT: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba,
}
AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
