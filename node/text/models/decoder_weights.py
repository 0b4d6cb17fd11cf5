"""Turns a checkpoint's tensors into the decoder's packed layers: all of them, or one worker's part."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from node.kernels.interface import ExpertStacks, Matrix, Norm
from node.linear.lora.targets import Module
from node.linear.packer import Packer
from node.process.machine import return_freed_memory
from node.text.layers.attention import Attention
from node.text.layers.experts import Experts, Mixture, Mlp
from node.text.layers.linear import Embedding, GatheredLinear, Linear, RowLinear, SideBySide
from node.text.layers.part import WHOLE, Part
from node.text.models.decoder_config import DecoderConfig
from node.weights.quantized import Quantized, Weight, alike, dense, join_rows, stack
from node.weights.tensor_files import TensorFiles


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Linear | SideBySide
    query_norm: Norm | None
    key_norm: Norm | None
    attention: Attention
    output: RowLinear
    mlp_norm: Norm
    mlp: Mlp | Mixture


class _Channels(NamedTuple):
    total: int
    own: range


class _Projection(NamedTuple):
    weight: Weight
    bias: Tensor | None
    module: Module


class DecoderWeights:
    def __init__(self, folder: Path, config: DecoderConfig, packer: Packer, part: Part = WHOLE) -> None:
        self._files = TensorFiles(folder, sliced=part != WHOLE, before_cut=packer.rounded)
        self._config = config
        self._packer = packer
        self._kernels = kernels = packer.kernels
        self._part = part
        self.nbytes = 0
        # A checkpoint saved from the bare model, as embedding models are, has no prefix and no head.
        bare = "embed_tokens.weight" in self._files
        root = "" if bare else "model."
        self.embedding: Embedding | None = None
        self.head: GatheredLinear | None = None
        if part.first:
            table, head = self._vocabulary(f"{root}embed_tokens.weight", bare)
            self.embedding = Embedding(kernels, table, part, config.vocab_size)
            self.head = GatheredLinear(kernels, head, part, config.vocab_size) if head else None
        layers = part.layers(config.num_hidden_layers)
        self.layers = [self._layer(f"{root}layers.{number}", number) for number in layers]
        self.norm = self._norm(f"{root}norm", config.hidden_size) if part.last else None
        elsewhere = [f"{root}layers.{number}." for number in range(config.num_hidden_layers) if number not in layers]
        elsewhere += [f"{root}embed_tokens.", "lm_head."] * (not part.first) + [f"{root}norm."] * (not part.last)
        self._files.skip(*elsewhere)
        self._files.check_all_taken()
        self.nbytes += packer.nbytes
        return_freed_memory()

    def _vocabulary(self, name: str, bare: bool) -> tuple[Matrix, Matrix | None]:
        files, tied, head_name = self._files, self._config.tie_word_embeddings, "lm_head.weight"
        shape, rows = (self._config.vocab_size, self._config.hidden_size), self._part.share(self._config.vocab_size)
        table = files.take(head_name if tied and name not in files and head_name in files else name, *shape, rows=rows)
        embedding = self._packer.vocabulary(table)
        if head_name not in files and (bare or tied):
            return embedding, None if bare else embedding
        head = files.take(head_name, *shape, rows=rows)
        return embedding, embedding if tied and _same(head, table) else self._packer.vocabulary(head)

    def _layer(self, path: str, number: int) -> Layer:
        config, part, attention = self._config, self._part, f"{path}.self_attn"
        hidden, size, inner = config.hidden_size, config.head_size, config.intermediate_size
        heads, kv_heads = part.heads(config.num_attention_heads, config.kv_heads)
        queries = _Channels(config.num_attention_heads * size, range(heads.start * size, heads.stop * size))
        keys = _Channels(config.kv_heads * size, range(kv_heads.start * size, kv_heads.stop * size))
        return Layer(
            attention_norm=self._norm(f"{path}.input_layernorm", hidden),
            qkv=self._qkv(self._from_hidden(attention, {"q_proj": queries, "k_proj": keys, "v_proj": keys})),
            query_norm=self._norm(f"{attention}.q_norm", size) if config.has_head_norms else None,
            key_norm=self._norm(f"{attention}.k_norm", size) if config.has_head_norms else None,
            attention=Attention(self._kernels, number, size**-0.5, config.window(number)),
            output=self._to_hidden(attention, "o_proj", queries),
            mlp_norm=self._norm(f"{path}.post_attention_layernorm", hidden),
            mlp=self._mixture(f"{path}.mlp")
            if config.has_experts(number)
            else self._mlp(f"{path}.mlp", _Channels(inner, part.channels(inner))),
        )

    def _mlp(self, path: str, inner: _Channels) -> Mlp:
        gate_up = self._fused(self._from_hidden(path, {"gate_proj": inner, "up_proj": inner}), gated=True)
        return Mlp(gate_up, self._to_hidden(path, "down_proj", inner))

    def _mixture(self, path: str) -> Mixture:
        config, files, kernels = self._config, self._files, self._kernels
        count, hidden, width = config.num_experts, config.hidden_size, config.moe_intermediate_size
        held, inner = self._part.experts(count), self._part.expert_channels(width)
        router = Linear(kernels, self._packer.unchanged(files.take(f"{path}.gate.weight", count, hidden)))

        def stacked(name: str, *shape: int, **part: range) -> Weight:
            names = (f"{path}.experts.{number}.{name}.weight" for number in held)
            return stack([files.take(each, *shape, **part) for each in names])

        # The first stack is packed before the second is read.
        pack_up = partial(self._packer.layer, gated=True)
        if (fused := f"{path}.experts.gate_up_proj") in files:
            halves = inner, range(width + inner.start, width + inner.stop)  # the gate's rows, then up's
            gate_up = pack_up(files.take(fused, count, 2 * width, hidden, experts=held, rows=halves))
            down = files.take(f"{path}.experts.down_proj", count, hidden, width, experts=held, columns=inner)
        else:
            gate_up = pack_up(
                join_rows([stacked(name, width, hidden, rows=inner) for name in ("gate_proj", "up_proj")])
            )
            down = stacked("down_proj", hidden, width, columns=inner)
            files.skip(*(f"{path}.experts.{number}." for number in range(count) if number not in held))
        stacks = ExpertStacks(gate_up, self._packer.layer(down), first=held.start)
        experts = Experts(kernels, self._part, stacks, count)
        return Mixture(router, experts, config.num_experts_per_tok, config.norm_topk_prob)

    def _from_hidden(self, path: str, outputs: dict[str, _Channels]) -> list[_Projection]:
        """The column-parallel projections that read the hidden state."""
        files, hidden = self._files, self._config.hidden_size
        return [
            _Projection(
                files.take(f"{path}.{name}.weight", count, hidden, rows=own),
                dense(files.take(f"{path}.{name}.bias", count, rows=own)) if self._config.has_bias(name) else None,
                Module(f"{path}.{name}".removeprefix("model."), count, hidden, rows=own),
            )
            for name, (count, own) in outputs.items()
        ]

    def _qkv(self, projections: list[_Projection]) -> Linear | SideBySide:
        """One product, unless they are quantized differently. A GGUF file often gives the values more bits."""
        runs = [projections[:1]]
        for before, projection in pairwise(projections):
            if not alike(before.weight, projection.weight):
                runs.append([])
            runs[-1].append(projection)
        return SideBySide(tuple(map(self._fused, runs))) if len(runs) > 1 else self._fused(projections)

    def _fused(self, projections: list[_Projection], *, gated: bool = False) -> Linear:
        weight = join_rows([each.weight for each in projections])
        biases = [each.bias for each in projections if each.bias is not None]
        matrix = self._packer.layer(weight, torch.cat(biases) if biases else None, gated=gated)
        return Linear(self._kernels, self._packer.adaptable(matrix, *(each.module for each in projections)))

    def _to_hidden(self, path: str, name: str, inputs: _Channels) -> RowLinear:
        hidden = self._config.hidden_size
        weight = self._files.take(f"{path}.{name}.weight", hidden, inputs.total, columns=inputs.own)
        bias = dense(self._files.take(f"{path}.{name}.bias", hidden)) if self._config.has_bias(name) else None
        matrix = self._packer.layer(weight, None if inputs.own.start else bias)
        module = Module(f"{path}.{name}".removeprefix("model."), hidden, inputs.total, columns=inputs.own)
        return RowLinear(self._kernels, self._packer.adaptable(matrix, module), self._part)

    def _norm(self, path: str, width: int) -> Norm:
        weight = dense(self._files.take(f"{path}.weight", width)).to(self._kernels.device, torch.float32)
        self.nbytes += weight.nbytes
        return Norm(weight, self._config.rms_norm_eps)


def _same(first: Weight, second: Weight) -> bool:
    if not alike(first, second):
        return False
    if isinstance(first, Quantized) and isinstance(second, Quantized):
        return torch.equal(first.codes, second.codes) and torch.equal(first.scales, second.scales)
    return torch.equal(dense(first), dense(second))
