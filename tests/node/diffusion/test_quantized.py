"""A quantized denoiser stays packed, and draws what diffusers does with the same weights dequantized."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from adapter.roles import Role
from node.diffusion.packing.layers import PackedLinear
from node.settings import StartupError
from node.weights.quantized import Method
from node.weights.rounding import quantize
from tests.node.diffusion.adapters import ATTENTION, adapted, save_diffusers
from tests.node.diffusion.pipelines import difference, reference
from tests.node.diffusion.ranks import Ranks, mixed, runner, work
from tests.node.kernels.backends import installed_library
from tests.node.weights import quantizers

WEIGHTS = "diffusion_pytorch_model.safetensors"
BLOCKS = r"transformer_blocks\..*weight$"


@pytest.fixture(autouse=True)
def native_kernels():
    """The reference kernels dequantize as they load."""
    installed_library()


def packed_layers(rank):
    return {path: layer for path, layer in rank.pipeline.denoiser.named_modules() if isinstance(layer, PackedLinear)}


def rounded_copy(base, to, rank, method):
    """With the values of the layers that the rank has packed."""
    file = next(path for path in shutil.copytree(base, to).glob(f"[ut]*/{WEIGHTS}"))
    tensors = load_file(file)
    for key in (f"{path}.weight" for path in packed_layers(rank)):
        tensors[key] = quantize(tensors[key], Method(method)).dequantize()
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, file)
    return to


@pytest.mark.parametrize(("name", "method"), [("flux-dev", "int4"), ("sdxl", "int8"), ("qwen-image", "fp8")])
def test_quantizing_at_load(checkpoint, tmp_path, name, method):
    rank, each = runner(base := checkpoint(name), quantization=method), work(steps=2)
    assert f"float32 with {method} weights" in rank.summary
    expected = reference(rounded_copy(base, tmp_path / "copy", rank, method), each)
    [picture] = Ranks(rank, rank, rank).draw([each])
    assert difference(picture, expected) <= 2
    if method == "int4":  # the others round too little to tell from the unrounded model
        pixels = np.frombuffer(picture.pixels, np.uint8).reshape(expected.shape)
        assert 3 * (pixels != expected).mean() < (pixels != reference(base, each)).mean()
    assert {layer._product.matrix.scheme.method.value for layer in packed_layers(rank).values()} == {method}
    blocks = (each for path, each in rank.pipeline.denoiser.named_parameters() if "transformer_blocks" in path)
    assert all(each.dim() == 1 or len(each) <= 6 for each in blocks), "a block keeps a matrix of floats"


def test_an_adapter_on_a_quantized_denoiser(checkpoint, tmp_path):
    base, each = checkpoint("flux-dev"), work(steps=2)
    file = save_diffusers(tmp_path, base, {"transformer": [*ATTENTION, "proj_out"]})
    ranks = adapted(base, file, quantization="int4")
    rounded = rounded_copy(base, tmp_path / "copy", ranks.runners[Role.DENOISE], "int4")
    assert difference(ranks.draw([each])[0], reference(rounded, each, lora=file)) <= 2


def test_sixteen_bit_activations_pass_through_the_kernels(checkpoint):
    base, each = checkpoint("flux-schnell"), work(steps=1)
    picture = mixed(base, dtype="bfloat16", quantization="int8").draw([each])[0]
    assert difference(picture, reference(base, each, torch.bfloat16)) <= 12


def quantized_by(tool, base, to):
    """The pipeline with its transformer quantized, and with what the tool dequantizes that to."""
    folders = [shutil.copytree(base, to / name) for name in ("quantized", "dequantized")]
    own = folders[0] / "transformer"
    (own / WEIGHTS).rename(own / "model.safetensors")
    tool(own)
    (own / "model.safetensors").rename(own / WEIGHTS)
    (own / "dequantized/model.safetensors").rename(folders[1] / "transformer" / WEIGHTS)
    shutil.rmtree(own / "dequantized")
    return folders


def compressed(preset, pattern=BLOCKS, **weights):
    return lambda own: quantizers.compressed_tensors(own, quantizers.scheme_of(preset, **weights), pattern=pattern)


@pytest.mark.parametrize(
    ("tool", "method"),
    [
        (compressed("W4A16_ASYM", r"weight$", group_size=16), "int4"),  # the embedders too
        (compressed("NVFP4A16"), "fp4"),
        (lambda own: quantizers.fp8(own, BLOCKS, weight_block_size=(16, 16)), "fp8"),
    ],
)
def test_a_quantized_checkpoint_needs_no_flag(checkpoint, tmp_path, tool, method):
    folder, dequantized = quantized_by(tool, checkpoint("flux-schnell"), tmp_path)
    ranks = Ranks(*(runner(folder, role) for role in (Role.ENCODE, Role.DENOISE, Role.VAE)))
    assert f"with {method} weights" in ranks.runners[Role.DENOISE].summary
    assert difference(ranks.draw([each := work(steps=2)])[0], reference(dequantized, each)) <= 2


def test_a_quantized_checkpoint_that_disagrees_with_its_config_is_refused(checkpoint, tmp_path):
    folder, _ = quantized_by(compressed("FP8_DYNAMIC"), checkpoint("flux-schnell"), tmp_path)
    file, q = folder / "transformer" / WEIGHTS, "transformer_blocks.0.attn.to_q"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    for changed, cause in [
        ({f"{q}.weight_scale": None}, "weight_scale is missing"),
        ({"x_embedder.bias": None}, "lacks the tensor x_embedder.bias"),
        ({f"{q}.bias": torch.ones(3)}, r"has shape \(3,\)"),
        ({f"{q}.pre_quant_scale": torch.ones(16)}, "does not explain, such as .*pre_quant_scale"),
    ]:
        save_file({key: tensor for key, tensor in (tensors | changed).items() if tensor is not None}, file)
        with pytest.raises(StartupError, match=cause):
            runner(folder, Role.DENOISE)
