"""Loads a checkpoint into transformers' own classes, or says by name why Baton can't serve it."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from node.settings import ModelSettings, StartupError
from node.weights.config_files import Json, read_json, without_bom

_LENGTH_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length"
_STATE_KEYS = "state_size", "mamba_d_state", "lru_width", "rescale_every"
_BUFFERS = ".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias"  # constants that old checkpoints saved


def refusal(folder: Path, model_type: str, why: str) -> StartupError:
    return StartupError(f"Can't serve {folder} ({model_type}): {why}. docs/text-models.md lists what Baton can serve.")


def load_pretrained(folder: Path, settings: ModelSettings, device: torch.device) -> tuple[Any, bool, int]:
    """The model, whether it has an output head, and the longest sequence that it computes exactly."""
    raw = read_json(folder / "config.json")
    kind = raw["model_type"]
    remote = settings.trust_remote_code and bool(raw.get("auto_map"))
    if not remote and kind not in transformers.CONFIG_MAPPING:
        hint = "; if you trust the checkpoint's own code, pass --trust-remote-code" if raw.get("auto_map") else ""
        raise refusal(folder, kind, f"transformers {transformers.__version__} does not know this model type{hint}")
    transformers.logging.disable_progress_bar()
    with without_bom(folder) as readable:
        try:
            config = transformers.AutoConfig.from_pretrained(readable, trust_remote_code=remote)
        except Exception as error:  # each config class validates in its own way
            raise StartupError(f"{folder / 'config.json'} is not a valid {kind} config: {error}") from error
        if why := _unusual_layers(config) or (None if remote else _unusual_class(config)):
            raise refusal(folder, kind, why)
        length = _context_length(
            folder, config.to_dict() | {key: getattr(config, key, None) for key in _LENGTH_KEYS}, settings
        )
        has_head = all(name.endswith(("CausalLM", "LMHeadModel")) for name in config.architectures or ())
        auto: Any = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
        try:
            model, report = auto.from_pretrained(
                readable,
                config=config,
                dtype=_dtype(settings, config, device),
                use_safetensors=True,
                trust_remote_code=remote,
                output_loading_info=True,
            )
        except Exception as error:  # damaged files, wrong shapes and missing packages share no type
            raise StartupError(f"Can't load the weights in {folder}: {error}") from error
    # transformers fills in what is missing with random numbers, and skips what it does not expect.
    if missing := sorted(report["missing_keys"]):
        raise refusal(folder, kind, f"weights that its config.json calls for are missing, such as {missing[0]}")
    if extra := sorted(name for name in report["unexpected_keys"] if not name.endswith(_BUFFERS)):
        raise refusal(folder, kind, f"it has weights that its config.json does not explain, such as {extra[0]}")
    for module in model.modules():
        # GPT-2 stores its matrices transposed, a layout for which torch's 16-bit CPU product is many times slower.
        if isinstance(module, Conv1D) and model.dtype != torch.float32:
            module.weight.data = module.weight.data.t().contiguous().t()
    return model.to(device).eval(), has_head, length


def _dtype(settings: ModelSettings, config: Any, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        dtype: torch.dtype = getattr(torch, settings.dtype)
        return dtype
    # On most CPUs, torch multiplies 16-bit matrices many times more slowly than float32 ones.
    return config.dtype if device.type != "cpu" and config.dtype in (torch.bfloat16, torch.float16) else torch.float32


def _unusual_layers(config: Any) -> str | None:
    kind = config.model_type
    if getattr(config, "is_encoder_decoder", False):
        return "it is an encoder-decoder model"
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return "it is an encoder-only model"
    if config.get_text_config() is not config:
        return "it is a multimodal model"
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        return "its attention is bidirectional"
    if kind in ("bloom", "mpt") or getattr(config, "alibi", False):
        return "it uses ALiBi"
    if getattr(config, "attention_chunk_size", None):
        return "it uses chunked attention"
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it is a state-space or hybrid model, with {' and '.join(sorted(others))} layers"
    if any(hasattr(config, key) for key in _STATE_KEYS):
        return "it is a state-space or hybrid model"
    return None


def _unusual_class(config: Any) -> str | None:
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if causal is None:
        return "it is not a causal language model"
    known = causal, modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type)
    for name in config.architectures or ():
        if name.lower() not in [str(known_name).lower() for known_name in known]:
            hint = "; if you trust its own code, pass --trust-remote-code" if getattr(config, "auto_map", None) else ""
            return f"its architecture is {name}, not {causal}{hint}"
    return None


def _context_length(folder: Path, config: Json, settings: ModelSettings) -> int:
    length: int | None = next((config[key] for key in _LENGTH_KEYS if config[key]), settings.max_model_len)
    if length is None:
        raise StartupError(f"{folder / 'config.json'} gives no context length. Pass --max-model-len.")
    rope = config.get("rope_parameters") or {}
    # Some models have a set of parameters for each kind of layer. Dynamic rope changes only past `length`.
    for part in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        trained = config.get("original_max_position_embeddings") or part.get("original_max_position_embeddings")
        if part.get("rope_type") == "longrope" and trained and (settings.max_model_len or length) > trained:
            why = f"past {trained} tokens its rope (longrope) depends on the length; pass --max-model-len {trained}"
            raise refusal(folder, config["model_type"], why)
    if rope.get("rope_type") == "yarn":  # turned on by hand, it stretches a length that the config may still give
        return max(length, int(rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)))
    return length
