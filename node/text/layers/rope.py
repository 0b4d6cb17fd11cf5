"""Rotary position embeddings: their frequencies under each kind of scaling, and a table of cosines and sines."""

import math
from typing import Literal

import torch
from msgspec import Struct
from torch import Tensor

_PAGE = 1024  # positions that the table grows by


class RopeConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A config's `rope_parameters`. A field that is not listed might change the model, so it is refused."""

    rope_type: Literal["default", "linear", "llama3", "yarn"]
    rope_theta: float
    original_max_position_embeddings: int
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool = True

    def frequencies(self, head_dim: int) -> Tensor:
        """Radians per position. Float32 throughout, since that is the rounding that checkpoints were trained with."""
        plain: Tensor = 1.0 / self.rope_theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
        kept = self._kept(plain)
        return (1 - kept) * plain / self.factor + kept * plain

    @property
    def amplitude(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        return 1 + 0.1 * math.log(max(self.factor, 1))

    def _kept(self, plain: Tensor) -> Tensor:
        """For each frequency, 1 if scaling leaves it alone, 0 if it is divided by the factor, or a blend."""
        rotations = self.original_max_position_embeddings / (2 * math.pi)  # over the trained context, at frequency 1
        match self.rope_type:
            case "default":
                return torch.ones_like(plain)
            case "linear":
                return torch.zeros_like(plain)
            case "llama3":
                band = self.high_freq_factor - self.low_freq_factor
                return ((rotations * plain - self.low_freq_factor) / band).clamp(0, 1)
            case "yarn":
                fast, slow = (
                    len(plain) * math.log(rotations / beta, self.rope_theta)
                    for beta in (self.beta_fast or 32, self.beta_slow or 1)
                )
                if self.truncate:
                    fast, slow = math.floor(fast), math.ceil(slow)
                fast, slow = max(fast, 0), min(slow, 2 * len(plain) - 1)
                return 1 - ((torch.arange(len(plain)) - fast) / (slow - fast or 1e-3)).clamp(0, 1)


class Rope:
    """The table grows with the longest sequence seen, so a long context costs nothing until it is used."""

    def __init__(self, config: RopeConfig, head_dim: int, device: torch.device) -> None:
        self._frequencies = config.frequencies(head_dim)
        self._amplitude = config.amplitude
        self.cos_sin = torch.empty(0, head_dim, dtype=torch.float32, device=device)  # [position, cosines | sines]

    def extend(self, position: int) -> bool:
        """Make the table reach this position, and say whether it was reallocated."""
        missing = range(self.cos_sin.shape[0], position + 1, _PAGE)
        if missing:
            self.cos_sin = torch.cat([self.cos_sin, *map(self._page, missing)])
        return bool(missing)

    def _page(self, start: int) -> Tensor:
        angles = torch.arange(start, start + _PAGE, dtype=torch.float32)[:, None] * self._frequencies
        return (torch.cat([angles.cos(), angles.sin()], dim=1) * self._amplitude).to(self.cos_sin.device)
