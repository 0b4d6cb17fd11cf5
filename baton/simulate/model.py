"""Counts a text model's weights and cache from its config alone. It imports torch and transformers."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from baton.simulate.sizes import Attention, ModelSizes, Weights
from node.cache.kv_cache import CacheShape
from node.cache.layout import CacheLayout, KvShape
from node.settings import ModelSettings, Sharding, StartupError
from node.text.layers.part import WHOLE
from node.text.models.model import check_config
from node.text.models.transformers.definition import read_definition
from node.text.models.transformers.dry_run import dry_run
from node.weights.config_files import read_json, read_text
from node.weights.formats.compressed_tensors import CompressedTensors
from node.weights.formats.gptq import AutoRound, Awq, Gptq
from node.weights.formats.modelopt import ModelOpt
from node.weights.formats.mxfp4 import Mxfp4
from node.weights.formats.quantization_config import read_format
from node.weights.hub import download_files
from node.weights.paths import expanded

SCALE_BITS = 0.5  # for each weight that is quantized in groups
_FLAG_BITS = {"fp8": 8, "int8": 8 + SCALE_BITS, "int4": 4 + SCALE_BITS}
_ACTIVE_EXPERTS = "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "num_experts_per_token"
_MAKES_LATENT = re.compile(r"\.(q|kv)_a_proj")  # all heads read its output, so --tp can't split it


@contextmanager
def config_folder(source: str) -> Iterator[Path]:
    """A folder whose config.json is that of `source`: such a file under any name, a folder, or a hub name."""
    path = expanded(source)
    if path.is_dir():
        yield path
    elif path.suffix.lower() == ".gguf" or (":" in source and not path.exists()):
        raise StartupError(f"{source} is a GGUF model. Simulate the model that it was made from, with --quantization.")
    elif path.exists():
        read_json(path)
        with tempfile.TemporaryDirectory(prefix="baton-") as folder:
            Path(folder, "config.json").write_text(read_text(path), "utf-8")
            try:
                yield Path(folder)
            except StartupError as error:
                raise StartupError(
                    re.sub(f"{re.escape(folder)}(/config.json)?", lambda _: source, str(error))
                ) from None
    elif source.startswith((".", "/", "~")) or source.lower().endswith(".json") or source.count("/") > 1:
        raise StartupError(f"There is no file or folder {source}.")
    else:
        yield download_files(source, None, lambda _: ["config.json"])[0]


def refusal(folder: Path, settings: ModelSettings, sharding: Sharding) -> str | None:
    """What a node would say of this model under this sharding, if it would not start."""
    try:
        check_config(folder, settings, sharding)
    except StartupError as error:
        return str(error)
    return None


def read_sizes(folder: Path, settings: ModelSettings) -> ModelSizes:
    if not isinstance(read_json(folder / "config.json").get("model_type"), str):
        raise StartupError(f"{folder / 'config.json'} has no model_type. Give the config of a text model.")
    definition = read_definition(folder, settings)
    if not definition.has_head:
        raise StartupError(f"{folder} only embeds, and `baton simulate` plans for models that generate text.")
    dtype = definition.dtype_for(settings)
    needs, text = dry_run(definition, WHOLE).needs, definition.config.get_text_config()
    layout = CacheLayout(needs, dtype, settings, definition.context_length)

    model = definition.build_empty()
    trunk = model.base_model.get_decoder()
    stacks = [module for module in trunk.modules() if hasattr(module, "has_gate")]  # of experts
    experts = len(stacks[0].down_proj) if stacks else 0
    counts = _count(trunk, stacks, experts)
    head = model.get_output_embeddings().weight
    if head is trunk.get_input_embeddings().weight:
        counts["lookup"] -= head.numel()
    layer_bits, expert_bits = _bits(folder, settings, 8 * dtype.itemsize)

    def attention(need: KvShape, layers: int) -> Attention:
        token = CacheShape(1, 1, need.head_dim, layout.block_size, layout.sections[0].dtype, need.latent)
        pair_flops = 2 * text.num_attention_heads * (token.head_dim + token.value_dim)
        return Attention(layers, need.kv_heads, token.cell_bytes // layout.block_size, pair_flops, need.window)

    return ModelSizes(
        layers=text.num_hidden_layers,
        hidden_bytes=text.hidden_size * dtype.itemsize,
        vocab_size=len(head),
        context_length=definition.context_length,
        split=Weights(counts["split"], layer_bits),
        whole=Weights(counts["whole"], layer_bits),
        head=Weights(head.numel(), 8 * dtype.itemsize),
        lookup=Weights(counts["lookup"], 8 * dtype.itemsize),
        experts=Weights(counts["experts"], expert_bits),
        expert_layers=len(stacks),
        expert_count=experts,
        active_experts=_active_experts(text, folder) if stacks else 0,
        attention=tuple(
            attention(need, layers) for need, layers in Counter(needs).items() if isinstance(need, KvShape)
        ),
        state_bytes=sum(state.heads * state.head_bytes for state in layout.states.values()),
        page_bytes=layout.page_bytes,
        cache_groups=layout.groups,
    )


def _count(trunk: Any, stacks: list[Any], experts: int) -> Counter[str]:
    """The trunk's parameters, by their field of `ModelSizes`."""
    tables = (each for each in trunk.modules() if isinstance(each, torch.nn.Embedding))
    kinds = {table.weight: "lookup" for table in tables}
    kinds |= {parameter: "experts" for stack in stacks for parameter in stack.parameters()}
    counts = Counter[str]()
    for name, parameter in trunk.named_parameters():
        routes = parameter.dim() == 2 and len(parameter) == experts and re.search(r"\.(gate|router)\.", name)
        is_whole = parameter.dim() < 2 or routes or _MAKES_LATENT.search(name)
        counts[kinds.get(parameter, "whole" if is_whole else "split")] += parameter.numel()
    return counts


def _active_experts(text: Any, folder: Path) -> int:
    for name in _ACTIVE_EXPERTS:
        if isinstance(count := getattr(text, name, None), int):
            return count
    raise StartupError(f"{folder / 'config.json'} does not say how many experts a token takes: num_experts_per_tok.")


def _bits(folder: Path, settings: ModelSettings, unquantized: int) -> tuple[float, float]:
    """Of a weight in a layer, and in an expert. A checkpoint's format is taken to cover all of them."""
    bits: float = _FLAG_BITS[settings.quantization] if settings.quantization else unquantized
    match stored := read_format(folder, read_json(folder / "config.json")):
        case None:
            pass
        case Mxfp4():
            return bits, 4.25
        case Gptq() | Awq() | AutoRound():
            bits = stored.bits + SCALE_BITS
        case CompressedTensors():
            widths = (each.weights.num_bits for each in (stored.config_groups or {}).values() if each.weights)
            bits = max((width + SCALE_BITS * (width < 8) for width in widths), default=bits)
        case ModelOpt() if not stored.quant_algo:
            pass
        case ModelOpt() if "FP4" in str(stored.quant_algo):
            bits = 4 + SCALE_BITS
        case _:
            bits = 8
    return bits, bits
