"""Turns a checkpoint's tensors into the decoder's packed layers."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from node.kernels.interface import Kernels, Matrix, Norm
from node.text.decoder_config import DecoderConfig
from node.text.experts import Experts, Mlp
from node.text.tensor_files import TensorFiles


@dataclass(frozen=True, slots=True)
class Layer:
    index: int
    window: int | None
    attention_norm: Norm
    qkv: Matrix
    query_norm: Norm | None
    key_norm: Norm | None
    output: Matrix
    mlp_norm: Norm
    mlp: Mlp | Experts


class DecoderWeights:
    def __init__(self, folder: Path, config: DecoderConfig, kernels: Kernels) -> None:
        self._files = TensorFiles(folder)
        self._config = config
        self._kernels = kernels
        self.nbytes = 0
        # A checkpoint saved from the bare model, as embedding models are, has no prefix and no head.
        bare = "embed_tokens.weight" in self._files
        root = "" if bare else "model."
        self.embedding, self.head = self._vocabulary(f"{root}embed_tokens.weight", bare)
        self.layers = [self._layer(f"{root}layers.{index}", index) for index in range(config.num_hidden_layers)]
        self.norm = self._norm(f"{root}norm", config.hidden_size)
        self._files.check_all_taken()
        _return_freed_memory()

    def _vocabulary(self, name: str, bare: bool) -> tuple[Matrix, Matrix | None]:
        files, tied, head_name = self._files, self._config.tie_word_embeddings, "lm_head.weight"
        shape = self._config.vocab_size, self._config.hidden_size
        table = files.take(head_name if tied and name not in files and head_name in files else name, *shape)
        embedding = self._pack(table)
        if head_name not in files and (bare or tied):
            return embedding, None if bare else embedding
        head = files.take(head_name, *shape)
        return embedding, embedding if tied and torch.equal(head, table) else self._pack(head)

    def _layer(self, path: str, index: int) -> Layer:
        config, attention = self._config, f"{path}.self_attn"
        hidden, size = config.hidden_size, config.head_size
        queries, keys = config.num_attention_heads * size, config.kv_heads * size
        return Layer(
            index=index,
            window=config.window(index),
            attention_norm=self._norm(f"{path}.input_layernorm", hidden),
            qkv=self._linear(attention, hidden, {"q_proj": queries, "k_proj": keys, "v_proj": keys}),
            query_norm=self._norm(f"{attention}.q_norm", size) if config.has_head_norms else None,
            key_norm=self._norm(f"{attention}.k_norm", size) if config.has_head_norms else None,
            output=self._linear(attention, queries, {"o_proj": hidden}),
            mlp_norm=self._norm(f"{path}.post_attention_layernorm", hidden),
            mlp=self._experts(f"{path}.mlp")
            if config.has_experts(index)
            else self._mlp(f"{path}.mlp", config.intermediate_size),
        )

    def _mlp(self, path: str, inner: int) -> Mlp:
        hidden = self._config.hidden_size
        gate_up = self._linear(path, hidden, {"gate_proj": inner, "up_proj": inner}, gated=True)
        return Mlp(gate_up, self._linear(path, inner, {"down_proj": hidden}))

    def _experts(self, path: str) -> Experts:
        config = self._config
        count, hidden, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
        router = self._pack(self._files.take(f"{path}.gate.weight", count, hidden))
        if f"{path}.experts.gate_up_proj" in self._files:
            gate_ups = self._files.take(f"{path}.experts.gate_up_proj", count, 2 * inner, hidden)
            downs = self._files.take(f"{path}.experts.down_proj", count, hidden, inner)
            experts = [Mlp(self._pack(gate_ups[i], gated=True), self._pack(downs[i])) for i in range(count)]
        else:
            experts = [self._mlp(f"{path}.experts.{i}", inner) for i in range(count)]
        return Experts(router, experts, config.num_experts_per_tok, config.norm_topk_prob)

    def _linear(self, path: str, inputs: int, outputs: dict[str, int], *, gated: bool = False) -> Matrix:
        """Stack the projections that read the same input."""
        weight = torch.cat([self._files.take(f"{path}.{name}.weight", rows, inputs) for name, rows in outputs.items()])
        biases = [
            self._files.take(f"{path}.{name}.bias", rows)
            for name, rows in outputs.items()
            if self._config.has_bias(name)
        ]
        return self._pack(weight, torch.cat(biases) if biases else None, gated=gated)

    def _pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        matrix = self._kernels.pack(weight, bias, gated=gated)
        self.nbytes += matrix.nbytes
        return matrix

    def _norm(self, path: str, width: int) -> Norm:
        weight = self._files.take(f"{path}.weight", width).to(self._kernels.device, torch.float32)
        self.nbytes += weight.nbytes
        return Norm(weight, self._config.rms_norm_eps)


def _return_freed_memory() -> None:
    """glibc would otherwise keep the holes that the unpacked tensors left, for as long as the rank lives."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
