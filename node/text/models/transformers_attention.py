"""Baton's paged attention, as an attention implementation of transformers."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "baton"

# Query, key and value as [tokens, heads, head_dim]; the layer's number; the scale; the window.
Attend = Callable[[Tensor, Tensor, Tensor, int, float, int | None], Tensor]

_EXTRAS = {"softcap": "soft-capping", "s_aux": "sinks", "position_bias": "a position bias", "alibi": "ALiBi"}
_POSITIONS = "position_ids", "cache_position"  # any other tensor would change the result


class UnusualAttention(Exception):
    """The model asks for something that paged attention does not compute."""


class Pass:
    """One forward pass. Not every model passes extra arguments to its layers, so attention reads `_current`."""

    def __init__(self, attend: Attend) -> None:
        self.attend = attend
        self.layers = 0
        self.windows: list[tuple[Tensor, int | None]] = []  # each placeholder mask, and its sliding window

    def run(self, trunk: Any, tokens: list[int], positions: list[int], device: torch.device) -> Any:
        """The rows lie end to end as one sequence. Only attention needs to tell them apart."""
        input_ids, position_ids = torch.tensor([[tokens], [positions]], device=device)
        entered = _current.set(self)
        try:
            return trunk(input_ids=input_ids, position_ids=position_ids, use_cache=False)
        finally:
            _current.reset(entered)


_current: ContextVar[Pass] = ContextVar("pass")


def _mask(*, local_size: int | None = None, **_: Any) -> Tensor:
    """Returns a placeholder. The mask that a layer gets is the only sign of its window that every model gives."""
    placeholder = torch.zeros(1, 1, 1, 1)
    _current.get().windows.append((placeholder, local_size))
    return placeholder


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head_dim], and gives [1, tokens, heads, head_dim]."""
    current = _current.get()
    for name, option in options.items():
        if (name in _EXTRAS and option is not None) or (isinstance(option, Tensor) and name not in _POSITIONS):
            raise UnusualAttention(f"its attention uses {_EXTRAS.get(name, name)}")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise UnusualAttention("its attention is bidirectional")
    windows = [window for placeholder, window in current.windows if placeholder is attention_mask]
    if not windows:
        raise UnusualAttention("it builds its own attention mask")
    scale = options.get("scaling")
    scale = query.shape[3] ** -0.5 if scale is None else scale
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    attended = current.attend(q, k, v, current.layers, scale, windows[0])
    current.layers += 1
    return attended[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
