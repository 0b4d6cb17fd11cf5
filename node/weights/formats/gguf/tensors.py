"""Gives a GGUF file's tensors transformers' names, and undoes what llama.cpp's converter did to them."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from node.weights.config_files import Json
from node.weights.formats.gguf.blocks import conversion, read_weight
from node.weights.formats.gguf.config import config_of
from node.weights.formats.gguf.header import Header, TensorInfo, read_header
from node.weights.formats.gguf.rope import ROPE_TENSORS
from node.weights.quantized import Weight, dense, join_rows, map_rows
from node.weights.source import Source, Stored

log = logging.getLogger("baton.rank")

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    # The file stacks the experts. Each is read alone, so that a worker reads only its own.
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
# By model type, the names that differ.
_OWN_NAMES = {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
        "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
        "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
    },
    "gpt_oss": {"post_attention_norm": "post_attention_layernorm", "ffn_gate_inp": "mlp.router"},
}


def read_gguf(path: Path) -> Source:
    header = read_header(path)
    config = config_of(header)
    for kind, tensor in {tensor.kind: tensor for tensor in header.tensors.values()}.items():
        if method := conversion(tensor):
            log.warning(
                f"{path.name} has {kind.name} tensors, for which there is no kernel. "
                f"They are converted to {method.value} as they load, and take more memory than in the file."
            )
    tensors = (tensor for name, tensor in header.tensors.items() if name not in ROPE_TENSORS)
    return dict(entry for tensor in tensors for entry in _entries(header, config, tensor))


def _entries(header: Header, config: Json, tensor: TensorInfo) -> Iterator[tuple[str, Stored]]:
    match, family = _NAME.fullmatch(tensor.name), config["model_type"]
    layer, stem, suffix = match.groups() if match else (None, "", "")
    parent = f"model.layers.{layer}." if layer else ""
    if family == "gpt_oss" and stem in ("attn_sinks", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"):
        name, stored = _gpt_oss_entry(header, tensor, stem, suffix)
        yield parent + name, stored
        return
    if (module := (_IN_LAYER | _OWN_NAMES.get(family, {}) if layer else _OUTER).get(stem)) is None:
        raise header.refusal(f"it holds the tensor {tensor.name}, which Baton's {family} has no use for")
    name = f"{parent}{module}.{suffix}"
    if "{}" in name:
        if len(tensor.shape) != 3 or (count := tensor.shape[0]) != config.get("num_local_experts"):
            raise header.damage(f"{tensor.name} has shape {tensor.shape}, which is not a matrix for each expert")
        for number in range(count):
            expert = tensor._replace(shape=tensor.shape[1:], start=tensor.start + number * tensor.nbytes // count)
            yield name.format(number), _stored(expert)
    elif family in ("llama", "mixtral") and stem in ("attn_q", "attn_k"):
        if tensor.shape[0] % config["head_dim"]:
            raise header.damage(f"{tensor.name} has shape {tensor.shape}, but a head has {config['head_dim']} rows")
        yield name, _stored(tensor, partial(_unpaired, head_size=config["head_dim"]))
    elif family.startswith("gemma") and stem.endswith("norm"):  # the converter added the 1 that Gemma's norms add
        yield name, _stored(tensor, lambda tensor: dense(read_weight(tensor)).float() - 1)
    else:
        yield name, _stored(tensor)


def _stored(tensor: TensorInfo, read: Callable[[TensorInfo], Weight] = read_weight) -> Stored:
    return Stored(tensor.path, tensor.shape, partial(read, tensor))


def _gpt_oss_entry(header: Header, tensor: TensorInfo, stem: str, suffix: str) -> tuple[str, Stored]:
    """transformers keeps its experts as stacks of [inputs, outputs], in which the gate's outputs and up's alternate."""
    if stem == "attn_sinks":
        return "self_attn.sinks", _stored(tensor)
    if len(tensor.shape) != (2 if suffix == "bias" else 3):
        raise header.damage(f"{tensor.name} has shape {tensor.shape}")
    name, stored = "mlp.experts.down_proj", replace(_stored(tensor), read_some=partial(_some, read_weight, [tensor]))
    if stem != "ffn_down_exps":
        gate, up = (header.tensor(tensor.name.replace(stem, f"ffn_{half}_exps")) for half in ("gate", "up"))
        if gate.shape != up.shape:
            raise header.damage(f"{gate.name} has shape {gate.shape}, but {up.name} has {up.shape}")
        count, width, *rest = gate.shape
        name = "mlp.experts.gate_up_proj"
        stored = Stored(tensor.path, (count, 2 * width, *rest), partial(_alternating, gate, up))
        stored = replace(stored, read_some=partial(_some, _alternating, [gate, up]))
    if suffix == "bias":
        return f"{name}_bias", stored
    count, outputs, inputs = stored.shape
    return name, replace(stored, shape=(count, inputs, outputs), transposed=True)


def _some(read: Callable[..., Weight], stacks: list[TensorInfo], held: range) -> Weight:
    """`read` of only these experts of the stacks."""

    def cut(stack: TensorInfo) -> TensorInfo:
        start = stack.start + held.start * stack.nbytes // stack.shape[0]
        return stack._replace(shape=(len(held), *stack.shape[1:]), start=start)

    return read(*map(cut, stacks))


def _alternating(gate: TensorInfo, up: TensorInfo) -> Weight:
    def reorder(rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 1, (2, -1)).transpose(1, 2).flatten(1, 2)

    if len(gate.shape) == 2:
        return reorder(torch.cat([dense(read_weight(gate)), dense(read_weight(up))], 1))
    return map_rows(join_rows([read_weight(gate), read_weight(up)]), reorder)


def _unpaired(tensor: TensorInfo, head_size: int) -> Weight:
    """llama.cpp's Llama turns neighbouring channels together, and transformers' the two halves of a head."""

    def reorder(rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)

    return map_rows(read_weight(tensor), reorder)
