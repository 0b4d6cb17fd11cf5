"""Values that vLLM writes in another way. Each function gives Baton's flags for one, or raises ValueError."""

import json
import re
from decimal import Decimal
from typing import Any

Flags = dict[str, list[str] | None]  # by name. A switch has no values, and None takes a flag back.

_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
# Formats that a checkpoint's own config names.
_READ_FROM_CHECKPOINT = re.compile(
    r"(auto[-_])?(awq|gptq)(_marlin)?|auto-round|compressed[-_]tensors|fbgemm_fp8|gguf|modelopt\w*|moe_wna16"
    r"|(gpt_oss_)?mxfp4|none"
)
_SPECULATION_TUNING = re.compile(
    r"num_speculative_tokens\w*|prompt_lookup_\w+|suffix_decoding_\w+|draft_\w+_size|disable_\w+|\w+_backend"
    r"|enforce_eager|max_model_len"
)


def count(text: str) -> str:
    """32k is 32,000 and 32K is 32,768. Anything else is left for typer to judge."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([kmgKMG])", text.strip())
    return str(int(Decimal(match[1]) * _SUFFIXES[match[2]])) if match else text


def max_model_len(text: str) -> Flags:
    """Unless it is limited, Baton serves as long a context as its cache holds, which is vLLM's `auto`."""
    return {"max-model-len": None if text.strip().lower() in ("auto", "-1") else [count(text)]}


def quantization(text: str) -> Flags:
    return {"quantization": None if _READ_FROM_CHECKPOINT.fullmatch(text.strip().lower()) else [text]}


def executor(text: str) -> Flags:
    if text not in ("mp", "uni", "ray"):
        raise ValueError("use --launcher local or --launcher ray")
    return {"launcher": ["ray" if text == "ray" else "local"]}


def device_ids(text: str) -> Flags:
    if not re.fullmatch(r"[0-9]+(,[0-9]+)*", ids := text.replace(" ", "")):
        raise ValueError("give GPUs by their numbers, as in --devices cuda:0,cuda:1")
    return {"devices": [",".join(f"cuda:{number}" for number in ids.split(","))]}


def origins(text: str) -> Flags:
    """A JSON list. Baton's flag takes its items with commas between."""
    return {"cors-origin": [re.sub(r"""^\s*\[|\]\s*$|["']""", "", text)]}


def structured_outputs(text: str) -> Flags:
    fields = _object(text)
    if others := sorted(fields.keys() - {"backend", "reasoning_parser"}):
        raise ValueError(f"Baton has no setting for {others[0]}, so leave that out")
    return {"reasoning-parser": [str(fields["reasoning_parser"])]} if fields.get("reasoning_parser") else {}


def speculative_method(method: str) -> Flags:
    if method in ("ngram", "[ngram]", "ngram_gpu", "suffix"):
        return {"speculate": ["ngram"]}
    if method.endswith("mtp"):
        return {"speculate": ["mtp"]}
    if method not in ("draft_model", "eagle3"):
        raise ValueError(f"Baton has no method {method!r}. Use ngram, mtp, eagle3 or draft_model")
    return {"speculate": ["eagle" if method == "eagle3" else "draft"]}


def speculative_algorithm(name: str) -> Flags:
    """SGLang's. With no draft model, its EAGLE runs the checkpoint's MTP head."""
    ours = {"EAGLE": "mtp", "NEXTN": "mtp", "EAGLE3": "eagle", "STANDALONE": "draft", "NGRAM": "ngram"}
    if (method := ours.get(name.strip().upper())) is None:
        raise ValueError(f"Baton has no algorithm {name!r}. Use one of {', '.join(ours)}")
    return {"speculate": [method]}


def speculative_model(model: str) -> Flags:
    return speculative_method(model) if model in ("ngram", "[ngram]") else {"draft-model": [model]}


def speculative_config(text: str) -> Flags:
    """Baton chooses how many tokens to propose at each step, and speculation changes no token. So tuning is dropped."""
    flags = Flags()
    for name, value in _object(text).items():
        if value is None or _SPECULATION_TUNING.fullmatch(name):
            continue
        if name not in ("method", "model", "quantization"):
            raise ValueError(f"Baton has no setting for {name}, so leave that out")
        if name == "quantization":
            flags["draft-quantization"] = quantization(str(value))["quantization"]
        else:
            flags |= (speculative_method if name == "method" else speculative_model)(str(value))
    return flags


def _object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it takes a JSON object, in single quotes ({error})") from None
    if not isinstance(fields, dict):
        raise ValueError("it takes a JSON object")
    return fields
