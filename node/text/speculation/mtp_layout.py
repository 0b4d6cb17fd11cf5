"""Where a checkpoint keeps its multi-token prediction (MTP) head."""

from pathlib import Path
from typing import NamedTuple

from node.weights.config_files import text_config
from node.weights.formats.choice import open_source, read_config

_QWEN = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_DEEPSEEK = ("deepseek_v3", "glm4_moe", "glm4_moe_lite")
FAMILIES = "Qwen3.5, Qwen3-Next, DeepSeek-V3 and GLM-4 MoE"


class MtpLayout(NamedTuple):
    """Tensors' names. A checkpoint may have a head for each depth; the first then serves for all."""

    layer: str  # how those of its decoder layer begin
    projection: str
    token_norm: str
    hidden_norm: str
    output_norm: str
    norm_offset: float  # what the family adds to a norm's stored weights


def find_mtp(folder: Path) -> MtpLayout | None:
    """None unless the weights are there. Fine-tunes often drop them, and keep the config's count."""
    config = text_config(read_config(folder))
    if config.get("model_type") not in (*_QWEN, *_DEEPSEEK):
        return None
    names = open_source(folder, sliced=False)
    if config["model_type"] in _QWEN:
        norms = "mtp.pre_fc_norm_embedding.weight", "mtp.pre_fc_norm_hidden.weight", "mtp.norm.weight"
        return MtpLayout("mtp.layers.0.", "mtp.fc.weight", *norms, 1.0) if "mtp.fc.weight" in names else None
    ending = f"layers.{config.get('num_hidden_layers')}.eh_proj.weight"
    if (projection := next((name for name in names if name.endswith(ending)), None)) is None:
        return None
    layer = projection.removesuffix("eh_proj.weight")
    norms = f"{layer}enorm.weight", f"{layer}hnorm.weight", f"{layer}shared_head.norm.weight"
    return MtpLayout(layer, projection, *norms, 0.0)
