"""How an encoder's checkpoint wants texts prepared, and its tokens' states made into an embedding or a score."""

from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from node.settings import StartupError
from node.text.encoder.pooling import POOLINGS
from node.text.models.transformers.definition import Unsupported
from node.weights.checkpoint import Checkpoint
from node.weights.config_files import Json, Size, read_struct
from node.weights.sentence_modules import Module, read_modules

_TRUNKS = "Model", "ForMaskedLM", "ForPreTraining"  # classes that add nothing, or a head that only training uses


class TextOptions(Struct, frozen=True):
    """From sentence_bert_config.json."""

    max_seq_length: Size | None = None
    do_lower_case: bool = False


class _ModelOptions(Struct, frozen=True):
    """From config_sentence_transformers.json."""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None
    activation_fn: str | None = None


@dataclass(frozen=True)
class Recipe:
    text: TextOptions
    prompt: str  # goes before every text
    pooling: list[str]  # keys of `POOLINGS`, whose vectors are joined
    classifies: bool  # the pooled vector goes through the model's own classification head
    layers: list[Module]  # and otherwise through these
    kept: int | None  # how many of the result's leading values
    scores: bool  # it is a cross-encoder
    sigmoid: bool  # of the score

    @property
    def normalizes(self) -> bool:
        return not self.kept and [layer.kind for layer in self.layers[-1:]] == ["Normalize"]


def read_recipe(folder: Path, config: Json) -> Recipe:
    """As sentence-transformers would load the checkpoint. `config` is the model's. It needs no weights."""
    options = read_struct(folder / "config_sentence_transformers.json", _ModelOptions, optional=True)
    prompt = options.prompts.get(options.default_prompt_name or "") or ""
    architecture = (config.get("architectures") or ["Model"])[0]
    modules = read_modules(folder)[1:]  # the first is the model itself
    scores = Checkpoint(folder).is_cross_encoder
    classifies = scores and not modules
    if modules:
        pooling = _pooling(modules, prompt)
    elif classifies:
        pooling = [config.get("classifier_pooling", "cls")]
        if (labels := len(config["id2label"])) != 1:
            raise Unsupported(f"it is a classifier with {labels} labels, and a reranker gives one score")
    elif architecture.endswith(_TRUNKS):
        pooling = ["mean"]
    else:
        raise Unsupported(f"its architecture is {architecture}, which gives neither an embedding nor a score")
    text = read_struct(folder / "sentence_bert_config.json", TextOptions, optional=True)
    sigmoid = scores and _has_sigmoid(options, config)
    return Recipe(text, prompt, pooling, classifies, modules[1:], options.truncate_dim, scores, sigmoid)


def _pooling(modules: list[Module], prompt: str) -> list[str]:
    pooling, *layers = modules
    strange = [layer.kind for layer in layers if layer.kind not in ("Dense", "LayerNorm", "Normalize")]
    if strange := [pooling.kind] if pooling.kind != "Pooling" else strange:
        raise Unsupported(f"its modules.json asks for {strange[0]}, where Baton runs a Pooling and then dense layers")
    if not (modes := pooling.pooling_modes):
        raise StartupError(f"{pooling.folder / 'config.json'} is missing, or names no pooling. Download it again.")
    if unknown := set(modes) - POOLINGS.keys():
        raise Unsupported(f"its pooling is {min(unknown)!r}, and not one of {', '.join(POOLINGS)}")
    if prompt and not pooling.config.get("include_prompt", True):
        raise Unsupported("its pooling leaves out the tokens of its default prompt")
    return modes


def _has_sigmoid(options: _ModelOptions, config: Json) -> bool:
    """Each generation of sentence-transformers has saved the score's activation in another place."""
    path = (
        options.activation_fn
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if (name := str(path).rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise Unsupported(f"its score goes through {path}, and not through a sigmoid or nothing")
    return name == "Sigmoid"
