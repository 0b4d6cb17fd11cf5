"""Adapters and quantized weights on modular pipelines. The reference is diffusers, on a copy with the same values."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from adapter.roles import Role
from node.diffusion.packing.outline import block_linears, outline
from node.settings import StartupError
from node.weights.pipeline_folder import PipelineFolder
from node.weights.quantized import Method
from node.weights.rounding import quantize
from tests.node.diffusion.adapters import adapted, kohya, write
from tests.node.diffusion.modular.checkpoints import _pipeline, reference
from tests.node.diffusion.modular.films import pixels, steps, video
from tests.node.diffusion.pipelines import difference
from tests.node.diffusion.ranks import work

ROLES = Role.ENCODE, Role.DENOISE, Role.VAE
WAN = {"self_attn.v": (24, 24), "cross_attn.o": (24, 24), "ffn.2": (24, 32)}
FLUX2 = {"double_blocks_0_img_attn_proj": (16, 16), "single_blocks_0_linear2": (16, 64)}


def wan_lora(seed):
    """As ComfyUI takes them."""
    return kohya({f"diffusion_model.blocks.0.{name}": shape for name, shape in WAN.items()}, alpha=12.0, seed=seed)


def copy_of(base, to, method=None):
    """With the values that --quantization gives the blocks' linear layers."""
    folder = PipelineFolder(shutil.copytree(base, to))
    for name in folder.denoisers if method else ():
        [file] = folder.weight_files(name)
        tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
        for key in (f"{path}.weight" for path in block_linears(outline(folder, name))):
            tensors[key] = quantize(tensors[key], Method(method)).dequantize()
        save_file(tensors, file)
    return to


@pytest.mark.parametrize("method", [None, "int4"])
def test_each_of_wans_two_denoisers_gets_its_own_file(checkpoint, tmp_path, method):
    base, each = checkpoint("wan-experts"), video(frames=5)
    files = [write(tmp_path / f"pair/{name}_noise.safetensors", wan_lora(n)) for n, name in enumerate(["high", "low"])]
    ranks = adapted(base, files[1], files[0].parent, roles=ROLES, quantization=method)
    copy = copy_of(base, tmp_path / "copy", method)
    before = reference(copy, each)
    for ranks.lora, file in enumerate(reversed(files)):  # the low-noise file alone, and then both
        pipeline = _pipeline(copy)
        pipeline.load_lora_weights(file.parent, weight_name=file.name, load_into_transformer_2=not ranks.lora)
        expected = reference(copy, each)
        assert difference(expected, before) > 6, "this file hardly shows"
        assert difference(*pixels(steps(ranks, each)), expected) <= (3 if method else 1)
        before = expected
    denoisers = {target.module.path.partition(".")[0] for target in ranks.runners[Role.DENOISE].packing.lora_targets}
    assert denoisers == {"transformer", "transformer_2"}


def test_what_wans_converter_would_drop_is_refused_and_so_is_a_pair_for_one_denoiser(checkpoint, tmp_path):
    norm = {"diffusion_model.blocks.0.norm3.diff": wan_lora(0)["diffusion_model.blocks.0.ffn.2.lora_up.weight"][:, 0]}
    file = write(tmp_path / "high.safetensors", wan_lora(0) | {key: x.contiguous() for key, x in norm.items()})
    with pytest.raises(StartupError, match=r"no place in this model for 1 of its 7 tensors, such as .*norm3\.diff"):
        adapted(checkpoint("wan"), file, roles=[Role.VAE])
    write(tmp_path / "low.safetensors", wan_lora(1))
    with pytest.raises(StartupError, match="this model has one denoiser"):
        adapted(checkpoint("wan"), tmp_path, roles=[Role.VAE])


def test_flux2_takes_kohyas_layout_on_quantized_weights(checkpoint, tmp_path):
    base, each = checkpoint("flux2"), work(steps=2)
    file = write(
        tmp_path / "a.safetensors", kohya({f"lora_unet_{key}": shape for key, shape in FLUX2.items()}, alpha=16)
    )
    ranks, copy = adapted(base, file, roles=ROLES, quantization="fp8"), copy_of(base, tmp_path / "copy", "fp8")
    assert "with fp8 weights" in ranks.runners[Role.DENOISE].summary
    plain = reference(copy, each)
    _pipeline(copy).load_lora_weights(file.parent, weight_name=file.name)
    [made], expected = pixels(steps(ranks, each)), reference(copy, each)
    assert difference(made, expected) <= 1 and difference(made, plain) > 6
