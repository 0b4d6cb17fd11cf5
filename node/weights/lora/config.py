"""An adapter's adapter_config.json: what Baton takes from it, and what it refuses."""

import math
import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from node.settings import StartupError
from node.weights.config_files import Json, Size, as_struct, read_json

CONFIG = "adapter_config.json"
_MERGE = "Merge it into its base with peft's merge_and_unload, and serve the result as a model."

Alpha = Annotated[float, Meta(ge=-1e9, le=1e9)]

# Fields that change what an adapter computes, if they are set.
_FEATURES = {
    "use_dora": "is a DoRA adapter",
    "modules_to_save": "replaces whole layers",
    "trainable_token_indices": "changes the embeddings of some tokens",
    "target_parameters": "adapts bare parameters, such as experts",
    "lora_bias": "has biases",
    "layer_replication": "repeats layers",
    "alora_invocation_tokens": "applies only after certain tokens",
    "use_qalora": "pools its inputs",
    "use_bdlora": "has block-diagonal weights",
    "arrow_config": "routes among several adapters",
    "kasa_config": "changes its base's weights",
}
# Any other way to initialize an adapter, such as PiSSA, also changes the base's weights.
_PLAIN_INITS = "gaussian", "eva", "orthogonal", "mica", "nora"


class LoraConfig(Struct, frozen=True):
    """The defaults are peft's."""

    r: Size = 8
    lora_alpha: Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Size] = {}
    alpha_pattern: dict[str, Alpha] = {}
    target_modules: list[str] | str = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    init_lora_weights: bool | str = True
    base_model_name_or_path: str = ""

    @property
    def highest_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    def rank(self, path: str) -> int:
        return int(_for_path(self.rank_pattern, path, self.r))

    def scale(self, path: str) -> float:
        rank = self.rank(path)
        return _for_path(self.alpha_pattern, path, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def names(self, path: str) -> bool | None:
        """Whether the layer is among the targets. None unless they are simply a list of names."""
        if isinstance(self.target_modules, str) or not self.target_modules:
            return None
        if not any(f".{path}".endswith(f".{name}") for name in self.target_modules):
            return False
        return None if self.exclude_modules or self.layers_to_transform != [] else True


def _for_path(patterns: dict[str, int] | dict[str, float], path: str, default: float) -> float:
    """The value of the first pattern that matches how the path ends."""
    return next((value for pattern, value in patterns.items() if _ending(pattern).fullmatch(path)), default)


@lru_cache(maxsize=8192)  # EVA writes a pattern for each layer, which is more than `re` keeps compiled
def _ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:.*\.)?(?:{pattern})")


def read_lora_config(folder: Path) -> LoraConfig:
    return lora_config(read_json(folder / CONFIG), folder / CONFIG)


def lora_config(fields: Json, path: Path) -> LoraConfig:
    """`path` is the file that holds the fields."""
    fields = {name: value for name, value in fields.items() if value is not None}
    _refuse_features(fields)
    config = as_struct(fields, LoraConfig, path)
    for pattern in (*config.rank_pattern, *config.alpha_pattern):
        try:
            _ending(pattern)
        except re.error as error:
            why = f"which is no regular expression: {error.msg}"
            raise StartupError(f"{path} has the pattern {pattern!r}, {why}.") from None
    if isinstance(init := config.init_lora_weights, str) and init.lower() not in (*_PLAIN_INITS, "true", "false"):
        raise StartupError(
            f"Its init_lora_weights is {init!r}, which changes the base's weights too. Convert it to a plain adapter "
            "with path_initial_model_for_weight_conversion in peft's save_pretrained."
        )
    return config


def _refuse_features(fields: Json) -> None:
    if str(kind := fields.get("peft_type")).upper() != "LORA":
        raise StartupError(f"Its peft_type is {kind!r}, and Baton serves only LORA.")
    if str(task := fields.get("task_type", "CAUSAL_LM")).upper() not in ("CAUSAL_LM", "FEATURE_EXTRACTION"):
        raise StartupError(f"Its task_type is {task!r}, and Baton serves only CAUSAL_LM and FEATURE_EXTRACTION.")
    if str(bias := fields.get("bias", "none")).lower() != "none":
        raise StartupError(f"It changes its base's biases (bias is {bias!r}), which Baton can't serve. {_MERGE}")
    for name, feature in _FEATURES.items():
        if (value := fields.get(name)) and str(value).lower() != "false":
            raise StartupError(f"It {feature} ({name} is {str(value)[:100]}), which Baton can't serve. {_MERGE}")
