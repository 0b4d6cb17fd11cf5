"""What the rules in `small_models.py` can't work out from a family's default config."""

from typing import Any

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

_CODEBOOKS = "it takes audio codebooks, not text tokens"
_DRAFTER = "it is a draft model, which needs the hidden states and KV cache of its target"
UNBUILDABLE = {
    "gemma3n": "its vision tower needs timm, which is not installed",
    "gemma4_assistant": _DRAFTER,
    "gemma4_unified_assistant": _DRAFTER,
    "musicgen": _CODEBOOKS,
    "musicgen_melody": _CODEBOOKS,
}


def _rope(**fields: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, **fields}}


def _yarn(**fields: Any) -> dict[str, Any]:
    return _rope(rope_type="yarn", factor=8.0, original_max_position_embeddings=64, **fields)


_MHA = {"num_key_value_heads": 4}
_QWEN3_5 = {"head_dim": 32, **_rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)}
_QWEN3_VL = _rope(mrope_section=[4, 2, 2], mrope_interleaved=True)
_DEEPSTACK = {"vision_config": {"deepstack_visual_indexes": [0]}}
_LOW_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
_GEMMA4 = {
    "layer_types": [SLIDING, FULL] * 3,
    "num_kv_shared_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 2,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
}
_ASSISTANT = {
    "num_centroids": 7,
    "centroid_intermediate_top_k": 2,
    "text_config": {
        "num_kv_shared_layers": 6,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
    },
}
_MUSICGEN = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 1.5, "residual_multiplier": 0.6, "attention_multiplier": 0.2}
_CONV_AND_FULL = {"layer_types": ["conv", FULL, "conv", FULL]}

# Config fields by model type. A dict under the name of a sub-config holds fields of that sub-config.
EXCEPTIONS: dict[str, dict[str, Any]] = {
    # Features that published checkpoints use, but that the default config leaves off or too weak to matter.
    "bamba": {"attn_layer_indices": [1]},
    "cohere": {"logit_scale": 0.7},
    "cohere2": {"logit_scale": 0.7},
    "cohere2_moe": {"logit_scale": 0.7},
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "deepseek_v3": _yarn(beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0),
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "falcon_h1": {
        "head_dim": 32,
        "mamba_d_ssm": 96,
        "mamba_n_groups": 2,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "embedding_multiplier": 3.0,
        "lm_head_multiplier": 0.8,
        "key_multiplier": 0.7,
        "attention_in_multiplier": 1.2,
        "attention_out_multiplier": 0.9,
        "ssm_in_multiplier": 1.1,
        "ssm_out_multiplier": 0.6,
        "mlp_multipliers": [1.3, 0.7],
        "ssm_multipliers": [0.8, 1.2, 0.9, 1.4, 0.7],
    },
    "gemma2": _LOW_CAPS,
    "gemma3": {"mm_tokens_per_image": 4, "vision_config": {"image_size": 64, "vision_use_head": False}},
    "gemma3_text": {
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 10000.0},
            FULL: {"rope_type": "linear", "rope_theta": 1000000.0, "factor": 8.0},
        }
    },
    "gemma4": {"text_config": {"use_bidirectional_attention": "vision"}, "vision_config": {"standardize": True}},
    "gemma4_text": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": {"use_qk_norm": True, "attention_bias": True, "head_dim": 32, "routed_scaling_factor": 2.5},
    "gpt_oss": {"swiglu_limit": 1.5},
    "granite": _GRANITE,
    "granite_swa": _GRANITE,
    "granitemoe": _GRANITE,
    "granitemoe_swa": _GRANITE,
    "granitemoehybrid": _GRANITE | {"layer_types": [LINEAR, FULL] * 2},
    "granitemoeshared": _GRANITE | {"shared_intermediate_size": 48},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"num_hidden_layers": 6, "attn_layer_period": 3, "attn_layer_offset": 1},
    "laguna": {"layer_types": [FULL, SLIDING] * 2, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "lfm2": _CONV_AND_FULL | {"block_multiple_of": 16, "intermediate_size": 140},
    "lfm2_moe": _CONV_AND_FULL,
    "minimax_m2": _rope(partial_rotary_factor=0.5),
    "ministral": {"head_dim": 16},
    "mistral3": {"text_config": {"model_type": "ministral3"}},
    "nemotron_h": {
        "layers_block_type": [LINEAR, "moe", FULL, "mlp", LINEAR, FULL],
        "routed_scaling_factor": 2.5,
        "moe_latent_size": 24,
    },
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": {"head_dim": 32, "norm_topk_prob": True},
    "qwen3_next": {"head_dim": 32},
    "vaultgemma": _LOW_CAPS,
    # Sizes that must agree with each other, and fields that hold the numbers of layers.
    "cohere_compass_text": {"rope_parameters": {FULL: _rope(mrope_section=[3, 3, 2])["rope_parameters"]}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "deepseek_v4": {"partial_rotary_factor": 0.5, "compress_rate_hca": 16},
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1},
    "emu3": {"vocabulary_map": {"<image>": 258, "<|extra_200|>": 257}},
    "gemma3n_text": {
        "layer_types": [SLIDING, FULL] * 3,
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0, 0.0, 0.0],
        "intermediate_size": 96,
    },
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified_assistant": _ASSISTANT,
    "glm4v_moe_text": _rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1]),
    "gpt_neo": {"num_layers": 4, "attention_types": [[["global", "local"], 2]]},
    "inkling2_loop_text": {
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
    },
    "inkling2_text": {"n_layers_per_attn_res_block": 2},
    "kolibri1_1": {
        "layer_types": [SLIDING, "indexed_attention"],
        "kv_source_layers": [0, 1],
        "index_num_heads": 2,
    },
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 24},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "modernbert-decoder": {"local_attention": 66},
    "musicgen": _MUSICGEN,
    "musicgen_melody": _MUSICGEN,
    "qwen3_vl": _DEEPSTACK,
    "qwen3_vl_moe": _DEEPSTACK,
    "qwen3_vl_moe_text": _QWEN3_VL,
    "qwen3_vl_text": _QWEN3_VL,
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 40,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"attn_layers": ["local", "lsh"], "axial_pos_shape": [16, 32], "axial_pos_embds_dim": [16, 48]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
