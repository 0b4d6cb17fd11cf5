"""Puts Baton's stateless layers into one of transformers' models.

A module keeps its place and its attributes, and gets a layer as its `forward`. Modules are recognized by what they
hold and what they compute, never by their family. Whatever is not recognized stays as it is, and runs in torch.
Each matrix is read from the checkpoint just before it is packed, so that only one is ever held unpacked.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from node.kernels.interface import Matrix, Norm
from node.linear.lora.targets import Module
from node.linear.packer import Packer
from node.text.layers.attention import Latent
from node.text.layers.experts import Mlp
from node.text.layers.linear import Absent, Embedding, GatheredLinear, Linear, RowLinear, SpreadLinear
from node.text.layers.norm import GatedRmsNorm, RmsNorm
from node.text.layers.part import Part
from node.text.layers.shares import Channels
from node.text.models.transformers import probes
from node.text.models.transformers.deferred import read, read_dense, read_in_place
from node.text.models.transformers.hooks import keep_latent
from node.text.models.transformers.packed_weight import PackedWeight, set_weight
from node.text.models.transformers.splits import COLWISE, GATHERED, ROWWISE, SPREAD, Splits
from node.text.models.transformers.swap_experts import is_experts, linear_routers, swap_experts
from node.weights.quantized import join_rows, map_rows, narrowed
from node.weights.rounding import cut_inputs


class Swap:
    def __init__(self, packer: Packer, part: Part, splits: Splits | None = None) -> None:
        self.experts = 0  # in the last layer that has any
        self.embedding: Embedding | None = None
        self._packer, self._kernels, self._part = packer, packer.kernels, part
        self._splits = splits or Splits()
        self._unchanged: set[nn.Module] = set()  # linear layers that --quantization leaves alone
        self._done: set[nn.Module] = set()
        self._paths: dict[nn.Module, str] = {}  # of the modules that LoRA adapters may target

    @torch.no_grad()
    def apply(self, trunk: Any, head: nn.Module | None) -> None:
        """Afterwards the trunk and the head hold packed weights in place of all that was recognized."""
        read_in_place([*trunk.modules(), *filter(None, [head])], lambda tensor: tensor.dim() < 2)
        if self._part.first:
            self._vocabulary(trunk, head)
        self._unchanged |= linear_routers(trunk)
        self._paths = {module: path for path, module in trunk.named_modules()}
        styles, heads = self._splits.styles, self._splits.heads
        for path, module in trunk.named_modules():
            if module in self._done:
                continue
            for name, vector in list(module.named_parameters(recurse=False)):
                if styles.get(f"{path}.{name}") == COLWISE:  # a value for each head, such as its attention sink
                    setattr(
                        module, name, nn.Parameter(narrowed(read_dense(vector), self._part.share(len(vector))), False)
                    )
            has_own_heads = any(styles.get(f"{path}.{name}") == COLWISE for name in module._modules)
            if has_own_heads and path in heads and hasattr(module, "num_key_value_groups"):
                # With fewer KV heads than workers, each worker has a replica of one, which all its queries read.
                module.num_key_value_groups = min(module.num_key_value_groups, len(heads[path]))
            if probes.is_linear(module):
                self._linear(module, path)
            elif is_experts(module):
                parent = trunk.get_submodule(path.rpartition(".")[0])
                self.experts = swap_experts(module, parent, self._packer, self._part)
            elif hasattr(module, "expand_kv"):
                self._latent(module, heads.get(path))
            elif hasattr(module, "rope_type"):
                _fix_frequencies(module)
            elif isinstance(module, nn.Conv1d):  # the kernel reads [taps, channels]
                read_in_place([module])
                module.weight.data = module.weight.permute(2, 1, 0).contiguous().permute(2, 1, 0)
            elif probes.is_gated_mlp(module):
                self._mlp(module)
            elif norm := probes.as_rms_norm(module, gated=False):
                module.forward = RmsNorm(self._kernels, self._on_device(norm))
            elif norm := probes.as_rms_norm(module, gated=True):
                module.forward = GatedRmsNorm(self._kernels, self._on_device(norm))
        for parent in trunk.modules():
            vars(parent).update((name, _direct(child)) for name, child in parent.named_children())

    def _vocabulary(self, trunk: Any, head: Any) -> None:
        table, matrices = trunk.get_input_embeddings(), {}
        tied = head is not None and head.weight is table.weight and getattr(head, "bias", None) is None
        for module in vocabulary_tables(trunk).values():
            size = len(module.weight)
            matrices[module] = self._packer.vocabulary(narrowed(read(module.weight), self._part.share(size)))
            embedding = Embedding(self._kernels, matrices[module], self._part, size)
            set_weight(module, PackedWeight(embedding))
            self.embedding = embedding if module is table else self.embedding
        if type(head) is nn.Linear:
            own = self._part.share(head.out_features)
            bias = None if head.bias is None else narrowed(head.bias, own)
            matrix = matrices[table] if tied else self._packer.vocabulary(narrowed(read(head.weight), own), bias)
            self._install(head, GatheredLinear(self._kernels, matrix, self._part, head.out_features))

    def _linear(self, module: Any, path: str) -> None:
        weight, part = _weight_of(module), self._part
        style, (outputs, inputs) = self._splits.styles.get(path), weight.shape
        if style == ROWWISE:
            return self._install(module, self._row_linear(module, self._splits.own.get(path, part.channels(inputs))))
        shares = {COLWISE: part.channels(outputs), GATHERED: part.share(outputs)}
        own = self._splits.own.get(path, shares[COLWISE]) if style in (COLWISE, SPREAD) else shares.get(style or "")
        if own is not None and not own:
            return self._install(module, Absent(self._kernels, part, outputs, summed=False))
        rows = Channels(range(outputs) if own is None else own, outputs)
        pack = self._packer.unchanged if module in self._unchanged else self._packer.layer
        bias = None if module.bias is None else rows.take(module.bias)
        matrix = self._adaptable(pack(map_rows(read(weight), partial(rows.take, dim=0)), bias), module, rows=own)
        if style == GATHERED:
            return self._install(module, GatheredLinear(self._kernels, matrix, part, outputs))
        layer = SpreadLinear(self._kernels, matrix, rows) if style == SPREAD else Linear(self._kernels, matrix)
        return self._install(module, layer)

    def _row_linear(self, module: Any, columns: Sequence[int]) -> RowLinear | Absent:
        weight = _weight_of(module)
        if not columns:
            return Absent(self._kernels, self._part, len(weight), summed=True)
        own = range(columns[0], columns[-1] + 1)
        matrix = self._packer.layer(
            cut_inputs(self._packer.rounded(read(weight)), own), None if own.start else module.bias
        )
        return RowLinear(self._kernels, self._adaptable(matrix, module, columns=own), self._part, own.start)

    def _adaptable(self, matrix: Matrix, *fused: Any, **own: Any) -> Matrix:
        if fused[0] not in self._paths:
            return matrix
        outputs, inputs = _weight_of(fused[0]).shape
        return self._packer.adaptable(matrix, *(Module(self._paths[each], outputs, inputs, **own) for each in fused))

    def _mlp(self, module: Any) -> None:
        gate, up, own = module.gate_proj, module.up_proj, self._part.channels(module.up_proj.out_features)
        bias = None if up.bias is None else torch.cat([narrowed(gate.bias, own), narrowed(up.bias, own)])
        matrix = self._packer.layer(
            join_rows([narrowed(read(each.weight), own) for each in (gate, up)]), bias, gated=True
        )
        matrix = self._adaptable(matrix, gate, up, rows=own)
        module.forward = mlp = Mlp(
            Linear(self._kernels, matrix), cast(RowLinear, self._row_linear(module.down_proj, own))
        )
        self._install(gate, mlp.gate_up, up)
        self._install(module.down_proj, mlp.down)

    def _latent(self, module: Any, heads: range | None) -> None:
        """Its keys' half is multiplied from the other side, across any groups, so it is dequantized. It is small."""
        self._unchanged.add(module.kv_b_proj)
        del self._paths[module.kv_b_proj]  # steps never call it, so an adapter there would have no effect
        sizes = module.qk_nope_head_dim, module.v_head_dim
        by_head = read_dense(module.kv_b_proj.weight).unflatten(0, (-1, sum(sizes)))
        keys, values = narrowed(by_head, heads).split(sizes, dim=1)
        pack = self._packer.unchanged
        keep_latent(module, Latent(self._kernels, pack(keys.mT), pack(values)) if len(keys) else None)

    def _install(self, module: Any, layer: Linear | Absent, *fused: nn.Module) -> None:
        module.forward = layer
        for each in (module, *fused):
            set_weight(each, PackedWeight(layer))
            self._done.add(each)

    def _on_device(self, norm: Norm) -> Norm:
        return replace(norm, weight=norm.weight.to(self._kernels.device))


def _weight_of(linear: Any) -> Tensor:
    """[outputs, inputs]. GPT-2's layers keep theirs transposed."""
    weight: Tensor = linear.weight
    return weight.mT if isinstance(linear, Conv1D) else weight


def vocabulary_tables(trunk: Any) -> dict[str, Any]:
    """By path. Some models have a second table, with an input for each layer."""
    return {
        name: module
        for name, module in trunk.named_modules()
        if module is trunk.get_input_embeddings()
        or (isinstance(module, nn.Embedding) and name.startswith("embed_tokens"))
    }


def _fix_frequencies(rotary: Any) -> None:
    """Dynamic and long rope read the positions on the host at each step, to see if they have passed a certain length.

    The context ends at that length, so the frequencies never change, and the reading would only rule out CUDA graphs.
    """
    kinds = rotary.rope_type  # one, or one for each kind of layer
    rotary.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"


class _Direct(partial[Tensor]):
    """Calls a module's layer, and has the module's attributes."""

    module: nn.Module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def _direct(module: nn.Module) -> nn.Module | _Direct:
    """What a parent keeps as a plain attribute. torch's ways to find and call a child add up to milliseconds a step."""
    if "forward" not in vars(module):
        return module
    direct = _Direct(module.forward)
    direct.module = module
    return direct
