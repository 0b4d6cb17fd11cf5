"""A checkpoint's multi-token prediction head: two norms and a projection, before one layer of the model's own kind."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from torch import Tensor

from node.cache.layout import Cache
from node.kernels.batch import Batch
from node.kernels.interface import Norm
from node.linear.packer import Packer
from node.settings import ModelSettings, StartupError
from node.text.layers.linear import Linear
from node.text.models.model import Model
from node.text.models.transformers.definition import Definition, read_definition
from node.text.models.transformers.model import TransformersModel
from node.text.speculation.embedding import embed, whole_embedding
from node.text.speculation.mtp_layout import MtpLayout
from node.weights.formats.choice import open_source
from node.weights.quantized import dense
from node.weights.source import Source, Stored
from node.weights.tensor_files import TensorFiles

_CHECK_TOKENS = 32  # the vocabulary with which the layer's start-up check runs
_NOT_THE_LAYERS = ("enorm.", "hnorm.", "eh_proj.", "shared_head.", "embed_tokens.")  # the last two copy the model's


class MtpHead:
    """It reads the target's final hidden state, and shares its embedding and its output head."""

    def __init__(self, folder: Path, names: MtpLayout, settings: ModelSettings, target: Model) -> None:
        definition = _one_layer(read_definition(folder, settings))
        self.hidden_size = width = definition.config.hidden_size
        source = _layer_source(folder, names, width)
        self._layer = TransformersModel(folder, settings, str(target.kernels.device), piece=(definition, source))
        self.kernels, self.cache_layout = self._layer.kernels, self._layer.cache_layout
        files, packer = TensorFiles(folder, sliced=False), Packer(self.kernels, settings.quantization)

        def norm(name: str) -> Norm:
            weight = dense(files.take(name, width)).to(self.kernels.device, torch.float32)
            return Norm(weight + names.norm_offset, definition.config.rms_norm_eps)

        self._token_norm, self._hidden_norm = norm(names.token_norm), norm(names.hidden_norm)
        self._projection = Linear(self.kernels, packer.layer(files.take(names.projection, width, 2 * width)))
        self._embedding = whole_embedding(target, folder, packer)
        self.weight_bytes = self._layer.weight_bytes + packer.nbytes

    def read(self, output: Tensor) -> Tensor:
        return output.clone()

    def forward(self, batch: Batch, cache: Cache, wanted: Sequence[int], hidden: Tensor) -> Tensor:
        both = hidden.new_empty(len(batch), 2 * self.hidden_size)
        tokens, states = both.chunk(2, dim=1)
        self.kernels.normalize(embed(self._embedding, batch), self._token_norm, tokens)
        self.kernels.normalize(hidden, self._hidden_norm, states)
        return self._layer.forward_layer(self._projection(both), batch, cache, wanted)

    def logits(self, output: Tensor, target: Model) -> Tensor:
        return target.logits(output)


def _one_layer(whole: Definition) -> Definition:
    """The family's bare text model, with one layer: of full attention, and of experts if the model has any."""
    config = copy.deepcopy(whole.config.get_text_config())
    config.dtype, config.num_hidden_layers = whole.config.dtype, 1
    config.vocab_size, config.pad_token_id = _CHECK_TOKENS, None
    fields = {"layer_types": ["full_attention"], "mlp_layer_types": ["sparse"], "first_k_dense_replace": 0}
    for name, value in fields.items():
        if hasattr(config, name):
            setattr(config, name, value)
    return replace(whole, config=config, auto=transformers.AutoModel)


def _layer_source(folder: Path, names: MtpLayout, width: int) -> Source:
    """Its tensors, under the names that they have in that model."""
    whole = open_source(folder, sliced=False)
    if names.output_norm not in whole:
        raise StartupError(f"{folder} lacks the tensor {names.output_norm}.")
    own = {name.removeprefix(names.layer): stored for name, stored in whole.items() if name.startswith(names.layer)}
    table = torch.randn(_CHECK_TOKENS, width, generator=torch.Generator().manual_seed(0))
    return {f"layers.0.{name}": stored for name, stored in own.items() if not name.startswith(_NOT_THE_LAYERS)} | {
        "norm.weight": whole[names.output_norm],
        "embed_tokens.weight": Stored(folder, (_CHECK_TOKENS, width), lambda: table),
    }
