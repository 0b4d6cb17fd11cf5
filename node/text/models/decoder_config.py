"""Reads a Llama-like config.json, old or new, and refuses whatever Baton's decoder would not compute exactly."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from node.settings import Sharding, StartupError
from node.text.layers.experts import check_experts
from node.text.layers.rope import RopeConfig
from node.weights.config_files import Size, unstated_dtype

# By model type: the stem of its class names, and what transformers assumes for a field that the config leaves out.
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 32}
_FAMILIES: dict[str, tuple[str, dict[str, int]]] = {
    "llama": ("Llama", {"max_position_embeddings": 2048}),
    "mistral": ("Mistral", {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}),
    "qwen2": ("Qwen2", _QWEN),
    "qwen3": ("Qwen3", _QWEN | {"head_dim": 128}),
    "qwen3_moe": ("Qwen3Moe", _QWEN | {"num_key_value_heads": 4, "num_experts": 128}),
}
# Each of these fields changes what a model type computes.
_REFUSED = ("auto_map", "per_layer_config", "rope_interleaved", "use_bidirectional_attention")


class UnsupportedConfig(StartupError):
    def __init__(self, why: str) -> None:
        super().__init__(f"Baton's own decoder can't run this config.json: {why}.")


class DecoderConfig(Struct, frozen=True, kw_only=True):
    """Fields have their names in config.json."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    rope_parameters: RopeConfig
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    hidden_act: Literal["silu", "swish"] = "silu"
    is_causal: Literal[True] = True
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    sliding_window: Size | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    num_experts: int = 0
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None
    norm_topk_prob: bool = False

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def context_length(self) -> int:
        rope = self.rope_parameters
        # Qwen's way to turn yarn on leaves max_position_embeddings as it was.
        stretched = int(rope.original_max_position_embeddings * rope.factor) if rope.rope_type == "yarn" else 0
        return max(self.max_position_embeddings, stretched)

    @property
    def has_head_norms(self) -> bool:
        return self.model_type in ("qwen3", "qwen3_moe")

    def has_bias(self, projection: str) -> bool:
        if projection in ("gate_proj", "up_proj", "down_proj"):
            return self.mlp_bias and self.model_type == "llama"
        if self.model_type == "qwen2":
            return projection != "o_proj"
        return self.attention_bias and self.model_type != "mistral"

    def window(self, layer: int) -> int | None:
        match self.model_type:
            case "llama":
                slides = False
            case "mistral":
                slides = not self.layer_types or self.layer_types[layer] == "sliding_attention"
            case "qwen3_moe":
                slides = self.use_sliding_window
            case _ if self.layer_types:
                slides = self.use_sliding_window and self.layer_types[layer] == "sliding_attention"
            case _:
                slides = self.use_sliding_window and layer >= self.max_window_layers
        return self.sliding_window if slides else None

    def has_experts(self, layer: int) -> bool:
        sparse = layer not in (self.mlp_only_layers or ()) and (layer + 1) % self.decoder_sparse_step == 0
        return self.model_type == "qwen3_moe" and self.num_experts > 0 and sparse


def parse_config(raw: Mapping[str, Any]) -> DecoderConfig:
    model_type = str(raw.get("model_type"))
    if model_type not in _FAMILIES:
        raise UnsupportedConfig(f"model_type is {model_type!r}, not one of {', '.join(_FAMILIES)}")
    stem, defaults = _FAMILIES[model_type]
    for architecture in raw.get("architectures") or ():
        if architecture not in (f"{stem}ForCausalLM", f"{stem}Model"):
            raise UnsupportedConfig(f"the architecture is {architecture}, not {stem}ForCausalLM")
    for field in _REFUSED:
        if raw.get(field):
            raise UnsupportedConfig(f"it sets {field}")

    fields: dict[str, Any] = {**defaults, **raw}
    fields["dtype"] = raw.get("dtype") or raw.get("torch_dtype") or unstated_dtype(raw)
    fields["rope_parameters"] = _rope_fields(fields)
    if "num_local_experts" in raw:
        fields["num_experts"] = raw["num_local_experts"]
    if model_type.startswith("qwen") and not raw.get("use_sliding_window"):
        fields["sliding_window"] = None
    try:
        config = msgspec.convert(fields, DecoderConfig)
    except msgspec.ValidationError as error:
        raise UnsupportedConfig(str(error)) from None
    _check(config)
    return config


def _rope_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    given = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise UnsupportedConfig(f"the rope parameters are {given!r}, not an object")
    rope = dict(given)
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", fields.get("rope_theta", 10000.0))
    rope.setdefault("original_max_position_embeddings", fields["max_position_embeddings"])
    if "original_max_position_embeddings" in fields:
        rope["original_max_position_embeddings"] = fields["original_max_position_embeddings"]
    if (share := rope.pop("partial_rotary_factor", fields.get("partial_rotary_factor"))) not in (None, 1):
        raise UnsupportedConfig(f"partial_rotary_factor is {share}")
    if rope["rope_type"] != "default" and "factor" not in rope:
        raise UnsupportedConfig(f"{rope['rope_type']} rope scaling has no factor")
    return rope


def _check(config: DecoderConfig) -> None:
    if config.num_attention_heads % config.kv_heads:
        raise UnsupportedConfig(f"{config.kv_heads} KV heads don't divide {config.num_attention_heads} heads")
    if config.head_size % 2 or not config.head_size:
        raise UnsupportedConfig(f"heads of {config.head_size} channels can't be rotated in pairs")
    if 0 < config.num_experts < config.num_experts_per_tok:
        raise UnsupportedConfig(f"a token takes {config.num_experts_per_tok} of {config.num_experts} experts")
    if kinds := config.layer_types:
        if len(kinds) != config.num_hidden_layers:
            raise UnsupportedConfig(f"layer_types has {len(kinds)} entries for {config.num_hidden_layers} layers")
        if any((kind == "sliding_attention") != bool(config.window(layer)) for layer, kind in enumerate(kinds)):
            raise UnsupportedConfig("layer_types disagrees with the sliding window")


def check_sharding(config: DecoderConfig, sharding: Sharding) -> None:
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    experts = config.num_experts if any(map(config.has_experts, range(layers))) else 0

    if sharding.ep > 1 and not experts:
        raise StartupError(f"--ep {sharding.ep} needs a model with experts, and this has none. Use --tp instead.")
    if sharding.ep > max(experts, 1):
        fitting = ", ".join(str(ways) for ways in range(1, experts + 1) if sharding.tp % ways == 0)
        raise StartupError(
            f"--ep {sharding.ep} is more than the model's {experts} experts. These would: --ep {fitting}."
        )
    check_experts(experts, sharding)
    if sharding.tp > heads:
        raise StartupError(
            f"--tp {sharding.tp} is more than the model's {heads} heads. Use --tp 1 to {heads}, with any --pp up to "
            f"{layers}, or --model-impl transformers, whose workers may go without a head."
        )
    if sharding.pp > layers:
        raise StartupError(f"--pp {sharding.pp} is more than the model's {layers} layers. Use --pp 1 to {layers}.")
