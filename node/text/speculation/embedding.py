"""The target's embedding, for a head that has none of its own."""

from pathlib import Path

import torch
from torch import Tensor

from node.kernels.batch import Batch
from node.linear.packer import Packer
from node.settings import StartupError
from node.text.layers.linear import Embedding
from node.text.layers.part import WHOLE
from node.text.models.model import Model
from node.weights.formats.choice import open_source


def whole_embedding(target: Model, folder: Path, packer: Packer) -> Embedding:
    """A sharded rank's lead holds only a share of the target's, so it reads a whole copy."""
    if target.part.sharding.tp == 1 and target.embedding:
        return target.embedding
    source = open_source(folder, sliced=False)
    if not (names := [name for name in source if name.endswith("embed_tokens.weight")]):
        raise StartupError(f"{folder} has no embed_tokens.weight for a head to share.")
    table = source[min(names, key=len)]
    return Embedding(packer.kernels, packer.vocabulary(table.read()), WHOLE, table.shape[0])


def embed(embedding: Embedding, batch: Batch) -> Tensor:
    kernels = embedding.kernels
    out = torch.empty(len(batch), embedding.matrix.inputs, dtype=kernels.activation_dtype, device=kernels.device)
    embedding.into(batch.tokens, out)
    return out
