"""What the cost of a step depends on: the sizes of a model, and the limits of a GPU."""

from dataclasses import dataclass
from typing import NamedTuple

from adapter.cache_groups import CacheGroup
from baton.plot import number


class Weights(NamedTuple):
    parameters: int
    bits: float

    @property
    def nbytes(self) -> float:
        return self.parameters * self.bits / 8


class Attention(NamedTuple):
    """The attention layers of one shape."""

    layers: int
    kv_heads: int
    head_bytes: int  # that one KV head of one layer caches for a token
    pair_flops: int  # for a token to attend to an earlier one, in all heads of one layer
    window: int  # 0 is the whole context


@dataclass(frozen=True)
class ModelSizes:
    layers: int
    hidden_bytes: int  # of a token's hidden state
    vocab_size: int
    context_length: int

    split: Weights  # the layers' matrices that --tp splits
    whole: Weights  # those that it can't: norms, routers, and the projections that make a latent
    head: Weights
    lookup: Weights  # embeddings, of which a token reads one row; without a table that is also the head
    experts: Weights  # the routed ones
    expert_layers: int
    expert_count: int  # in one layer
    active_experts: int  # of those, for one token

    attention: tuple[Attention, ...]
    state_bytes: int  # of a request, in all recurrent layers
    page_bytes: int
    cache_groups: tuple[CacheGroup, ...]

    @property
    def weights(self) -> tuple[Weights, ...]:
        return self.split, self.whole, self.head, self.lookup, self.experts

    @property
    def parameters(self) -> int:
        return sum(each.parameters for each in self.weights)

    @property
    def active_share(self) -> float:
        """Of the experts, for one token."""
        return self.active_experts / max(self.expert_count, 1)

    @property
    def token_bytes(self) -> int:
        """Of the cache, while the token is within every window."""
        return sum(each.layers * each.kv_heads * each.head_bytes for each in self.attention)

    def __str__(self) -> str:
        active = self.parameters - self.experts.parameters * (1 - self.active_share)
        each_token = f", {number(active / 1e9)} billion of them active" if self.expert_count else ""
        state = f" and {self.state_bytes / 2**20:,.1f} MiB a request" if self.state_bytes else ""
        return (
            f"{number(self.parameters / 1e9)} billion parameters{each_token}, "
            f"in {number(sum(each.nbytes for each in self.weights) / 2**30)} GiB. "
            f"The cache takes {self.token_bytes / 2**10:,.1f} KiB a token{state}."
        )


@dataclass(frozen=True)
class Gpu:
    """Speeds are per second, and a link's is for one direction."""

    arithmetic: float  # floating-point operations
    bandwidth: float  # bytes of its memory
    memory: float  # bytes
    link_speed: float  # bytes to a GPU of another host
    host_link_speed: float  # bytes to a GPU of its own host
    per_host: int
