"""Reads a denoiser one tensor at a time, through the readers of quantized formats."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn

from node.diffusion.packing.outline import block_linears, outline, stays_float32
from node.weights.formats.format import Format, to_source
from node.weights.formats.quantization_config import read_format
from node.weights.formats.safetensors_files import read_shards
from node.weights.pipeline_folder import PipelineFolder
from node.weights.quantized import Weight, dense
from node.weights.tensor_files import TensorFiles

Pack = Callable[[str, Weight, Tensor | None], nn.Module]  # takes a linear layer's path, its weight and its bias


def format_of(folder: PipelineFolder, name: str) -> Format | None:
    return read_format(folder.path / name, folder.config(name))


def read_denoiser(folder: PipelineFolder, name: str, dtype: torch.dtype, pack: Pack) -> Any:
    """Each layer of its blocks is packed as soon as it is read, so the 16-bit model is never in memory whole."""
    model, format, where = outline(folder, name), format_of(folder, name), folder.path / name
    source = to_source(read_shards(where, folder.weight_files(name), {}, sliced=False), format)
    files, expected = TensorFiles(where, sliced=False, source=source), model.state_dict()

    def take(key: str) -> Weight:
        return files.take(key, *expected.pop(key).shape)

    for path in block_linears(model):
        bias = dense(take(f"{path}.bias")) if f"{path}.bias" in expected else None
        model.set_submodule(path, pack(path, take(f"{path}.weight"), bias))
    for key in list(expected):
        own_dtype = torch.float32 if stays_float32(model, key) else dtype
        set_module_tensor_to_device(model, key, "cpu", dense(take(key)), own_dtype)
    # diffusers passes over tensors that a model has no place for. In a quantized file, one may be a scale.
    if format:
        files.check_all_taken()
    return model.eval()
