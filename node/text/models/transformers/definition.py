"""Finds transformers' class for a checkpoint, and builds it: empty from the config, or with its weights."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from node.settings import ModelSettings, StartupError
from node.text.models.transformers.deferred import defer
from node.weights.config_files import Json, unstated_dtype, without_bom
from node.weights.formats.choice import read_config
from node.weights.formats.gguf.names import is_gguf
from node.weights.source import AGAIN, Source

_LENGTH_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length"
_RECURRENT_LENGTH = 2**17  # for a state-space model, which has no limit of its own
_SPARSE_KEYS = "index_topk", "index_topk_blocks", "indexer_budget"
_BUFFERS = ".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias"  # constants that old checkpoints saved
_HEADS = "CausalLM", "LMHeadModel", "ConditionalGeneration"
# What a model's own code raises when it gets something that it does not expect.
MODEL_ERRORS = TypeError, ValueError, LookupError, AttributeError, RuntimeError


class Unsupported(Exception):
    """The model asks for something that Baton's layers do not compute. The message completes "Can't serve it: "."""


@dataclass(frozen=True)
class Definition:
    folder: Path
    config: Any
    auto: Any  # the class of transformers that picks the model's class
    remote: bool  # the checkpoint's own code may run
    context_length: int  # the longest sequence that it computes exactly

    @property
    def has_head(self) -> bool:
        return self.auto is not transformers.AutoModel

    def dtype_for(self, settings: ModelSettings) -> torch.dtype:
        own = self.config.dtype if self.config.dtype in (torch.bfloat16, torch.float16) else torch.float32
        dtype: torch.dtype = own if settings.dtype == "auto" else getattr(torch, settings.dtype)
        return dtype

    def refusal(self, why: object) -> StartupError:
        built_in = self.remote and self.config.model_type in transformers.CONFIG_MAPPING
        hint = "; transformers also defines this model, so try without --trust-remote-code" if built_in else ""
        return refusal(self.folder, self.config.model_type, f"{why}{hint}")

    @contextmanager
    def refusing(self, tried_on: str) -> Iterator[None]:
        """For running the model's own code on something of Baton's. Its failure becomes a StartupError."""
        try:
            yield
        except Unsupported as why:
            raise self.refusal(why) from None
        except MODEL_ERRORS as error:
            raise self.refusal(f"its layers fail on {tried_on}, with {error!r}") from error

    def build_empty(self) -> Any:
        """On the meta device, where tensors have a shape and no memory."""
        with torch.device("meta"):
            config = copy.deepcopy(self.config)
            return self.auto.from_config(config, attn_implementation="eager", trust_remote_code=self.remote).eval()

    @torch.no_grad()
    def load(self, source: Source, dtype: torch.dtype, *, towers: bool = False) -> Any:
        """Its tensors are `Deferred`: their names and shapes are checked, and none has been read.

        The checkpoint may lack its towers, unless they are wanted.
        """
        empty = self.build_empty()
        try:
            model, report = type(empty).from_pretrained(
                None,
                # The class may be for the text model alone, of a checkpoint that has towers too.
                config=self.config if type(empty.config) is type(self.config) else self.config.get_text_config(),
                state_dict={name: defer(stored, dtype) for name, stored in source.items()},
                dtype=dtype,
                attn_implementation="eager",
                ignore_mismatched_sizes=True,  # so that they are reported by name
                output_loading_info=True,
            )
        except Exception as error:  # tensors that can't be joined and missing packages share no type
            raise StartupError(f"Can't load the weights in {self.folder}: {error}") from error
        if report["mismatched_keys"]:
            name, stored, implied = min(report["mismatched_keys"])
            raise StartupError(
                f"Can't load the weights in {self.folder}: {name} has shape {tuple(stored)}, "
                f"but the config implies {tuple(implied)}. {AGAIN}"
            )
        # transformers fills in what is missing with random numbers, and skips what it does not expect.
        if missing := sorted(report["missing_keys"]) if towers else self._needed(report["missing_keys"], model):
            raise self.refusal(f"weights that its config calls for are missing, such as {missing[0]}")
        # The report has them renamed, which seldom changes how a name ends.
        spare = {_ending(name) for name in source} - {_ending(name) for name in source if not source[name].spare}
        unexpected = (name for name in report["unexpected_keys"] if _ending(name) not in spare)
        if extra := sorted(name for name in unexpected if not self._is_spare(name, model)):
            raise self.refusal(f"it has weights that its config does not explain, such as {extra[0]}")
        return model.eval()

    def _needed(self, names: Iterable[str], model: Any) -> list[str]:
        towers = _towers(model)
        return sorted(name for name in names if not name.startswith(towers))

    def _is_spare(self, name: str, model: Any) -> bool:
        """An old checkpoint's constant, or a weight of the multi-token prediction layers that follow the last layer."""
        text = self.config.get_text_config()
        drafts = range(getattr(text, "num_nextn_predict_layers", None) or 0)
        return name.endswith(_BUFFERS) or any(f"layers.{text.num_hidden_layers + i}." in name for i in drafts)


def _ending(name: str) -> str:
    return ".".join(name.split(".")[-2:])


def _towers(model: Any) -> tuple[str, ...]:
    """How the names begin of what a multimodal model holds beside its text trunk, all of which Baton drops."""
    trunk = model.base_model.get_decoder()
    if model.config.get_text_config() is model.config or trunk is model.base_model:
        return ()
    towers = [child for child in model.base_model.children() if trunk not in child.modules()]
    return tuple(f"{path}." for path, module in model.named_modules() if module in towers)


def read_definition(folder: Path, settings: ModelSettings) -> Definition:
    config, remote = read_model_config(folder, settings)
    kind, text = read_config(folder)["model_type"], _text_config(config)
    try:
        _check_layers(text)
        auto = _auto_class(config, kind, remote)
        length = _context_length(text.to_dict() | {key: getattr(text, key, None) for key in _LENGTH_KEYS}, settings)
    except Unsupported as why:
        raise refusal(folder, kind, why) from None
    return Definition(folder, config, auto, remote, length)


def read_model_config(folder: Path, settings: ModelSettings) -> tuple[Any, bool]:
    """transformers' config, and whether the checkpoint's own code runs."""
    raw = read_config(folder)
    kind = raw["model_type"]
    remote = settings.trust_remote_code and bool(raw.get("auto_map"))
    if not remote and kind not in transformers.CONFIG_MAPPING:
        hint = "; if you trust the checkpoint's own code, pass --trust-remote-code" if raw.get("auto_map") else ""
        raise refusal(folder, kind, f"transformers {transformers.__version__} does not know this model type{hint}")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it warns of slow kernels, which Baton replaces
    try:
        if is_gguf(folder):
            config = transformers.AutoConfig.for_model(**raw)
        else:
            with without_bom(folder) as readable:
                config = transformers.AutoConfig.from_pretrained(readable, trust_remote_code=remote)
    except Exception as error:  # each config class validates in its own way
        where = f"The metadata of {folder}" if is_gguf(folder) else folder / "config.json"
        raise StartupError(f"{where} is not a valid {kind} config: {error}") from error
    text = _text_config(config)
    config.dtype = config.dtype or text.dtype or getattr(torch, unstated_dtype(raw))
    for each in (config, text):  # Baton reads quantized weights itself, so transformers' quantizers must not run
        vars(each).pop("quantization_config", None)
    return config, remote


def _text_config(config: Any) -> Any:
    return config if config.is_encoder_decoder else config.get_text_config(decoder=True)


def refusal(folder: Path, model_type: str, why: object) -> StartupError:
    return StartupError(f"Can't serve {folder} ({model_type}): {why}. docs/text-models.md lists what Baton can serve.")


def _check_layers(config: Any) -> None:
    """Names the common causes plainly. The dry run finds the rest."""
    causes = {
        "it is an encoder-decoder model": config.is_encoder_decoder,
        "it is an encoder of a kind that Baton does not serve": config.model_type
        in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        # Gemma 4 has the value "vision", with which only pictures attend both ways.
        "its attention is bidirectional": getattr(config, "use_bidirectional_attention", None) in (True, "all")
        or not getattr(config, "is_causal", True),
        "it uses ALiBi": config.model_type in ("bloom", "mpt") or getattr(config, "alibi", False),
        "it uses chunked attention": getattr(config, "attention_chunk_size", None),
        "it uses sparse attention": any(getattr(config, key, None) for key in _SPARSE_KEYS)
        and set(getattr(config, "layer_types", None) or ()) != {"full_attention"},
    }
    for cause, holds in causes.items():
        if holds:
            raise Unsupported(cause)


def _auto_class(config: Any, kind: str, remote: bool) -> Any:
    """transformers may take a config for another `kind` than it states, as it does a mistral with `layer_types`."""
    names = config.architectures or []
    if remote:
        return transformers.AutoModelForCausalLM if all(n.endswith(_HEADS) for n in names) else transformers.AutoModel
    mappings: dict[Any, Any] = {
        transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        transformers.AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        transformers.AutoModel: modeling_auto.MODEL_MAPPING_NAMES,
    }
    known = {auto: str(each[config.model_type]) for auto, each in mappings.items() if config.model_type in each}
    if known.keys() <= {transformers.AutoModel}:
        raise Unsupported("it is not a causal language model")
    for auto, name in known.items():
        if all(given.lower() in (name.lower(), str(mappings[auto].get(kind)).lower()) for given in names):
            return auto
    hint = "; if you trust its own code, pass --trust-remote-code" if getattr(config, "auto_map", None) else ""
    raise Unsupported(f"its architecture is {names[0]}, not {next(iter(known.values()))}{hint}")


def _context_length(config: Json, settings: ModelSettings) -> int:
    length: int | None = next((config[key] for key in _LENGTH_KEYS if config[key]), settings.max_model_len)
    if length is None and "state_size" in config:
        return _RECURRENT_LENGTH
    if length is None:
        raise Unsupported("its config.json gives no context length; pass --max-model-len")
    rope = config.get("rope_parameters") or {}
    # Some models have a set of parameters for each kind of layer. Dynamic rope changes only past `length`.
    for part in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        trained = config.get("original_max_position_embeddings") or part.get("original_max_position_embeddings")
        if part.get("rope_type") == "longrope" and trained and (settings.max_model_len or length) > trained:
            why = f"past {trained} tokens its rope (longrope) depends on the length; pass --max-model-len {trained}"
            raise Unsupported(why)
    if rope.get("rope_type") == "yarn":  # turned on by hand, it stretches a length that the config may still give
        return max(length, int(rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)))
    return length
