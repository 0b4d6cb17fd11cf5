"""Which layers, heads, channels and experts of the tuned decoder a worker holds."""

from collections.abc import Callable
from dataclasses import dataclass

from node.settings import Sharding, StartupError
from node.text.models.decoder_config import DecoderConfig


def _share(total: int, ways: int, index: int) -> range:
    return range(index * total // ways, (index + 1) * total // ways)


@dataclass(frozen=True)
class Part:
    """Workers are numbered by pipeline stage. A stage is the `tp` workers that share consecutive layers."""

    sharding: Sharding
    worker: int

    @property
    def tp_rank(self) -> int:
        return self.worker % self.sharding.tp

    @property
    def first(self) -> bool:
        return self.worker < self.sharding.tp

    @property
    def last(self) -> bool:
        return self.worker >= self.sharding.workers - self.sharding.tp

    def layers(self, count: int) -> range:
        return _share(count, self.sharding.pp, self.worker // self.sharding.tp)

    def share(self, count: int) -> range:
        """This worker's tensor-parallel slice of the query heads, an MLP's channels or the vocabulary."""
        return _share(count, self.sharding.tp, self.tp_rank)

    def kv_heads(self, count: int) -> range:
        """With fewer KV heads than workers, each worker holds a replica of the head that its queries read."""
        share = self.share(count)
        return range(share.start, max(share.stop, share.start + 1))

    def experts(self, count: int) -> range:
        return _share(count, self.sharding.ep, self.tp_rank % self.sharding.ep)

    def expert_channels(self, count: int) -> range:
        return _share(count, self.sharding.tp // self.sharding.ep, self.tp_rank // self.sharding.ep)


WHOLE = Part(Sharding(), 0)


def check_sharding(config: DecoderConfig, sharding: Sharding) -> None:
    heads, kv_heads, layers = config.num_attention_heads, config.kv_heads, config.num_hidden_layers
    experts = config.num_experts if any(map(config.has_experts, range(layers))) else 0

    def splits_heads(ways: int) -> bool:
        return heads % ways == 0 and (kv_heads % ways == 0 or ways % kv_heads == 0)

    def fitting(fits: Callable[[int], bool]) -> str:
        return ", ".join(str(ways) for ways in range(1, heads + 1) if splits_heads(ways) and fits(ways))

    if sharding.ep > 1 and not experts:
        raise StartupError(f"--ep {sharding.ep} needs a model with experts, and this has none. Use --tp instead.")
    if experts % sharding.ep or (sharding.ep > 1 and not splits_heads(sharding.ep)):
        raise StartupError(
            f"--ep {sharding.ep} doesn't divide the model's {experts} experts, {heads} heads and {kv_heads} KV heads. "
            f"These would: --ep {fitting(lambda ways: experts % ways == 0)}."
        )
    if not splits_heads(sharding.tp):
        raise StartupError(
            f"--tp {sharding.tp} doesn't divide the model's {heads} heads and {kv_heads} KV heads. "
            f"These would: --tp {fitting(lambda ways: ways % sharding.ep == 0)}, with any --pp up to {layers}."
        )
    if sharding.pp > layers:
        raise StartupError(f"--pp {sharding.pp} is more than the model's {layers} layers. Use --pp 1 to {layers}.")
