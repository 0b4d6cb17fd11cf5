"""A small model with seeded weights for every causal family in transformers.

A small config is the family's default one, shrunk by rules on field names. Families that need more than the rules
are listed in `exceptions.py`.
"""

import copy
import dataclasses
import itertools
import math
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.pytorch_utils import Conv1D

from tests.census.exceptions import EXCEPTIONS, UNBUILDABLE

WRAPPERS = ["mistral3", "llava", "qwen3_vl", "qwen3_vl_moe", "kimi_k25", "glm4v_moe"]
MODEL_TYPES: list[str] = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral4", *WRAPPERS})

VOCAB_SIZE = 259
CONTEXT = 512
TRAINED_CONTEXT = 64  # What a scaled RoPE is stretched from: short, so that a prompt of 100 tokens goes beyond it.
MAX_LAYERS = 6
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}

# Each row is a small value and the names that families give to the fields which take it.
_SIZES = [
    (VOCAB_SIZE, "vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size pronunciation_vocab_size"),
    (CONTEXT, "max_position_embeddings n_positions n_ctx max_seq_len context_length max_target_positions"),
    (TRAINED_CONTEXT, "original_max_position_embeddings floor_scale log_scaling_n_floor rel_extent"),
    (33, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
    (33, "keep_window_size local_attention_window_len"),
    # Widths
    (64, "hidden_size d_model n_embd emb_dim backbone_hidden_size hidden_size_global"),
    (96, "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dim_ff dff d_inner mlp_dim"),
    (96, "feed_forward_size dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size"),
    (96, "intermediate_size_mlp"),
    (32, "embedding_size input_embedding_size output_embedding_size pronunciation_embed_dim shape_embed_dim"),
    (16, "hidden_size_per_layer_input laurel_rank adapter_rank gated_norm_rank hc_lowrank loop_gate_rank"),
    # Attention
    (4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    (4, "encoder_attention_heads decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads"),
    (2, "swa_num_key_value_heads"),
    (16, "head_dim swa_head_dim dim_head kv_channels attention_head_size"),
    (24, "query_pre_attn_scalar"),
    (8, "rotary_dim"),
    # Latent attention, and the indexers that choose which tokens a sparse attention layer sees
    (48, "q_lora_rank"),
    (32, "kv_lora_rank"),
    (16, "qk_nope_head_dim v_head_dim o_lora_rank index_head_dim indexer_head_dim"),
    (8, "qk_rope_head_dim index_block_size"),
    (4, "index_n_heads index_num_heads indexer_n_heads index_topk_blocks"),
    (40, "index_topk indexer_budget"),
    # Experts
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_topk moe_top_k moe_k"),
    (4, "zero_expert_num"),
    (1, "first_k_dense_replace num_dense_layers"),
    (32, "moe_intermediate_size expert_ffn_hidden_size router_hidden_size"),
    (48, "shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size"),
    (48, "moe_shared_expert_intermediate_size"),
    # Recurrent layers
    (8, "mamba_n_heads mamba_num_heads state_size ssm_state_size mamba_d_state"),
    (16, "mamba_head_dim mamba_chunk_size chunk_size linear_head_dim linear_key_head_dim"),
    (24, "linear_value_head_dim"),
    (4, "linear_num_heads linear_num_value_heads"),
    (2, "linear_num_key_heads n_groups o_groups"),
    # Vision and audio towers
    (64, "out_hidden_size output_proj_dims projection_hidden_size adapter_in_dim adapter_input_size adapter_out_dim"),
    (64, "vision_output_dim projector_input_dim projector_output_dim mm_embed_dim audio_embed_dim"),
    (32, "output_channels downsample_hidden_size base_channels codebook_size nemo_conv_channels"),
    (64, "ext_pw_out_channel depthwise_separable_out_channel"),
    (64, "num_position_embeddings position_embedding_size mm_posemb_size"),
    (8, "pos_emb_height pos_emb_width"),
    (2, "depth num_blocks num_global_layers conf_num_hidden_layers"),
]
SIZES = {name: size for size, names in _SIZES for name in names.split()}
LAYER_COUNTS = {"num_hidden_layers", "num_layers", "n_layer", "n_layers"} | {
    f"{prefix}{stack}_layers" for prefix in ("", "num_") for stack in ("encoder", "decoder")
}


class Unbuildable(Exception):
    """The family has no small model that runs on text alone."""


def small_config(model_type: str, **overrides: Any) -> PreTrainedConfig:
    """The family's config at a small size. `overrides` sets fields of its text config."""
    return _shrink(CONFIG_MAPPING[model_type], {}, {}, overrides)


def small_model(model_type: str, seed: int = 0, **overrides: Any) -> PreTrainedModel:
    """A float32 model with eager attention and experts, of the class that the family's checkpoints use."""
    if model_type in UNBUILDABLE:
        raise Unbuildable(UNBUILDABLE[model_type])
    config = small_config(model_type, **overrides)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = _model_class(model_type)._from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
        _randomize(model)
    return model.eval()


def _model_class(model_type: str) -> type[PreTrainedModel]:
    # The causal mapping gives only the text half of some multimodal families.
    names = {**MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    return getattr(transformers, (names | {"mistral4": "Mistral4ForCausalLM"})[model_type])


def _shrink(
    config_class: type[PreTrainedConfig], inherited: dict[str, Any], wanted: dict[str, Any], overrides: dict[str, Any]
) -> PreTrainedConfig:
    """For a sub-config, `inherited` holds the defaults its parent gives it, and `wanted` its parent's exceptions."""
    wanted = copy.deepcopy(EXCEPTIONS.get(config_class.model_type, {}) | wanted)
    declared = {field.name: field.default for field in dataclasses.fields(config_class)} | inherited
    fields = inherited | _small_sizes(declared) | _token_ids(declared)
    parts = config_class.sub_configs_defaults
    for name, spec in parts.items():
        part = wanted.pop(name, {})
        part_type = part.pop("model_type", None)
        part_class = CONFIG_MAPPING[part_type] if part_type else spec.config_class
        if not issubclass(part_class, PreTrainedConfig):
            part_class = spec.get_config_class(spec.model_type)
        defaults = {} if part_type else copy.deepcopy(spec.init_kwargs)
        fields[name] = _shrink(part_class, defaults, part, overrides if name == "text_config" else {})
    if "text_config" in parts:
        # The wrapper's own flag decides whether the head is tied.
        return config_class(**fields | wanted | {k: v for k, v in overrides.items() if k == "tie_word_embeddings"})
    if declared.keys() & (LAYER_COUNTS | {"layers_block_type"}):
        default = config_class(**copy.deepcopy(inherited))
        fields |= _few_layers(default, declared, wanted, overrides) | _short_rope(default)
        wanted = {name: value for name, value in wanted.items() if not _is_per_layer(value, _layer_count(wanted))}
    return config_class(**fields | wanted | copy.deepcopy(overrides))


def _small_sizes(declared: dict[str, Any]) -> dict[str, Any]:
    # A default of None or 0 means that the feature is off, or that the config derives the value from other fields.
    fields = {name: SIZES[name] for name, value in declared.items() if name in SIZES and value}
    if kv_heads := declared.get("num_key_value_heads"):
        fields["num_key_value_heads"] = min(kv_heads, 2)
    if "kv_lora_rank" in declared:  # Latent attention expands to one key for each query head.
        fields["num_key_value_heads"] = SIZES["num_attention_heads"]
    elif "num_key_value_heads" in declared and not kv_heads:
        fields["num_key_value_heads"] = 2
    if (declared.get("n_group") or 1) > 1:
        fields |= {"n_group": 4, "topk_group": 2}
    if "is_decoder" in declared:  # BERT and its relatives are causal only when told so.
        fields["is_decoder"] = True
    return fields


def _token_ids(declared: dict[str, Any]) -> dict[str, int]:
    """Move special tokens into the vocabulary. Markers of images and audio get its last ids."""
    names = [name for name, value in declared.items() if name.endswith(("_token_id", "_token_index"))]
    last_ids = itertools.count(VOCAB_SIZE - 1, -1)
    return {
        name: TOKEN_IDS[name] if name in TOKEN_IDS else next(last_ids)
        for name in names
        if declared[name] is not None or name in ("bos_token_id", "eos_token_id")
    }


def _few_layers(
    default: PreTrainedConfig, declared: dict[str, Any], wanted: dict[str, Any], overrides: dict[str, Any]
) -> dict[str, Any]:
    """The number of layers, and the lists with an entry for each layer, such as `layer_types`."""
    depth = getattr(default, "num_hidden_layers", None) if "num_decoder_layers" not in declared else None
    lists = {name: value for name, value in vars(default).items() if name in declared and _is_per_layer(value, depth)}
    # Two layers are of one kind if all the lists agree on them. Keep the first and the last layer of each kind.
    kinds = list(zip(*lists.values(), strict=True))
    first = {kinds.index(kind) for kind in kinds}
    last = {len(kinds) - 1 - kinds[::-1].index(kind) for kind in kinds}
    kept = sorted(first | last if len(first | last) <= MAX_LAYERS else first)
    lists = {name: [values[layer] for layer in kept] for name, values in lists.items()}
    lists |= {name: value for name, value in wanted.items() if _is_per_layer(value, _layer_count(wanted))}
    count = _layer_count(overrides) or _layer_count(wanted) or max(len(kept), 3)
    lists = {name: list(itertools.islice(itertools.cycle(values), count)) for name, values in lists.items()}
    return dict.fromkeys(declared.keys() & LAYER_COUNTS, count) | lists


def _layer_count(fields: dict[str, Any]) -> int | None:
    return fields.get("num_hidden_layers") or len(fields.get("layer_types") or fields.get("layers_block_type") or [])


def _is_per_layer(value: Any, layers: int | None) -> bool:
    return isinstance(value, list) and bool(layers) and len(value) == layers


def _short_rope(default: PreTrainedConfig) -> dict[str, Any]:
    rope = getattr(default, "rope_parameters", None) or {}
    if "original_max_position_embeddings" not in rope:
        return {}
    short = {"original_max_position_embeddings": TRAINED_CONTEXT, "factor": CONTEXT / TRAINED_CONTEXT}
    # The config derives the rotated share of a latent head from the head's sizes, which have changed.
    dropped = {"max_position_embeddings", "partial_rotary_factor" if hasattr(default, "kv_lora_rank") else None}
    return {"rope_parameters": {name: value for name, value in rope.items() if name not in dropped} | short}


@torch.no_grad()
def _randomize(model: PreTrainedModel) -> None:
    """transformers starts biases at zero, norms at one and matrices tiny, which hides a model that ignores them."""
    seen = set()
    for path, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in seen:  # A tied weight has several names.
            continue
        seen.add(id(tensor))
        owner, _, name = path.rpartition(".")
        if tensor.is_floating_point():
            tensor.copy_(_random_like(tensor, model.get_submodule(owner), name, path))
        elif name == "tid2eid":  # DeepSeek V4's table from each token to its experts.
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).topk(tensor.shape[1]).indices)


def _random_like(tensor: torch.Tensor, module: torch.nn.Module, name: str, path: str) -> torch.Tensor:
    noise = torch.randn(tensor.shape)
    # A recurrent state decays by exp(-exp(A_log) * softplus(dt_bias + ...)) a token. With these values the slowest
    # head remembers about a hundred tokens and the fastest a few.
    if name == "A_log":
        rates = torch.linspace(math.log(0.03), math.log(1.5), tensor.numel())
        return rates[torch.randperm(tensor.numel())].view(tensor.shape)
    if name == "dt_bias" or path.endswith(("dt_proj.bias", "dt_proj_bias")):
        return noise * 0.3 - 1.5
    if "sink" in name:  # A sink competes with the scores of all the keys.
        return noise + 2
    if tensor.squeeze().dim() <= 1 or "bias" in name or "Norm" in type(module).__name__:
        # Stay near the initial value, which is 1 for most norms but 0 for those that multiply by 1 + weight.
        start = tensor.nan_to_num(posinf=3.0, neginf=-3.0)
        return start + noise * 0.2 * torch.where(start == 0, 1.0, start.abs().clamp(max=1.0))
    return noise * _fan_in(tensor, module) ** -0.5


def _fan_in(weight: torch.Tensor, module: torch.nn.Module) -> int:
    if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d):
        return weight[0].numel()
    transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
    return weight.shape[-2 if transposed else -1]
