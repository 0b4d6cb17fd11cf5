import shutil
import subprocess
import sys

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from adapter.card import ImageCard
from adapter.roles import Role
from node.diffusion import precision
from node.settings import StartupError
from tests.node.diffusion.pipelines import difference, edit_json, reference
from tests.node.diffusion.ranks import PHOTO, Ranks, mixed, runner, staged, work

ROLES = (Role.ENCODE, Role.DENOISE, Role.VAE)
UNET_WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture
def copy(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / name)


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("name", ["sd-lenient", "sdxl-inpainting", "sd3-without-t5", "flux-dev", "qwen-image"])
def test_a_rank_starts_and_warms_up_without_the_other_stages_weights(checkpoint, copy, name, role):
    own = {
        Role.ENCODE: ("text_encoder",),
        Role.DENOISE: ("unet", "transformer"),
        Role.VAE: ("vae", "safety_checker"),
    }[role]
    folder = copy(name)
    for weights in folder.glob("*/*.safetensors"):
        if not weights.parent.name.startswith(own):
            weights.unlink()
    rank = runner(folder, role, max_batch=2)
    rank.warm_up()
    assert rank.card == mixed(checkpoint(name)).runners[role].card
    assert (rank.batch_tokens > 1) == (role is Role.DENOISE)


def test_the_card_gives_the_pipelines_own_defaults(checkpoint):
    cards = {name: staged(checkpoint(name)).runners[Role.ENCODE].card for name in ("sd1", "lcm", "sd3", "flux-dev")}
    options = ["negative_prompt", "guidance_scale", "image", "mask", "strength", "previews"]
    assert cards["sd1"] == ImageCard(64, 64, 50, size_multiple=8, pixels_per_token=16, max_steps=999, options=options)
    assert (cards["lcm"].steps, cards["lcm"].max_steps) == (4, 50)
    assert (cards["sd3"].width, cards["sd3"].steps, cards["sd3"].pixels_per_token) == (64, 28, 64)
    assert (cards["flux-dev"].width, "true_cfg_scale" in cards["flux-dev"].options) == (512, True)


def test_a_folder_with_only_fp16_weights_loads(checkpoint, tmp_path):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(checkpoint("sd1"), dtype=torch.float16)
    pipeline.save_pretrained(tmp_path / "variant", variant="fp16", max_shard_size="100KB")
    pipeline.save_pretrained(tmp_path / "plain")
    assert difference(staged(tmp_path / "variant").draw([work()])[0], reference(tmp_path / "plain", work())) <= 2


def test_sdxls_vae_stays_in_float32_beside_a_float16_unet(checkpoint):
    rank = runner(checkpoint("sdxl"), dtype="float16")
    assert rank.summary == "SDXL, float16"
    assert (rank.pipeline.family.denoiser.dtype, rank.pipeline.family.vae.dtype) == (torch.float16, torch.float32)
    assert any(Ranks(rank, rank, rank).draw([work(steps=2, image=PHOTO, strength=0.5)])[0].pixels)


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_takes_bfloat16_only_if_it_has_the_instructions(monkeypatch, native, expected):
    monkeypatch.setattr(precision, "_cpu_multiplies_bfloat16", lambda: native)
    assert precision.choose_dtype("auto", torch.device("cpu"), torch.float16) is expected


@pytest.mark.parametrize(("component", "method"), [("unet", "bitsandbytes"), ("text_encoder", "fp8")])
def test_a_quantized_model_that_baton_cannot_read_is_refused_on_every_role(copy, component, method):
    folder = copy("sd1")
    edit_json(folder / component / "config.json", quantization_config={"quant_method": method})
    for role in ROLES:
        with pytest.raises(StartupError, match=rf"{component}.* quantized .*{method}"):
            runner(folder, role)


@pytest.mark.parametrize(
    "class_name",
    [
        "StableDiffusionUpscalePipeline",
        "StableDiffusionXLImg2ImgPipeline",
        "StableDiffusionControlNetPipeline",
        "SanaVideoPipeline",
        "KandinskyPipeline",
        "DDPMPipeline",
    ],
)
def test_a_pipeline_for_something_else_is_refused_by_name(tmp_path, class_name):
    (tmp_path / "model_index.json").write_text(f'{{"_class_name": "{class_name}"}}')
    with pytest.raises(StartupError, match=f"{class_name} is not a text-to-image"):
        runner(tmp_path)


def test_a_pipeline_that_diffusers_lacks_is_refused_with_the_fix(tmp_path):
    (tmp_path / "model_index.json").write_text('{"_class_name": "NotYetWrittenPipeline"}')
    with pytest.raises(StartupError, match=r"has no NotYetWrittenPipeline\. Upgrade diffusers"):
        runner(tmp_path)


def test_a_folders_own_code_runs_only_when_trusted(checkpoint, copy, tmp_path, monkeypatch):
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = copy("sd1")
    edit_json(folder / "model_index.json", _class_name=["own", "OwnPipeline"])
    (folder / "own.py").write_text("import diffusers\nclass OwnPipeline(diffusers.StableDiffusionPipeline): pass\n")
    with pytest.raises(StartupError, match=r"OwnPipeline.*--trust-remote-code"):
        runner(folder)
    [picture] = mixed(folder, trust_remote_code=True).draw([work()])
    assert difference(picture, reference(checkpoint("sd1"), work())) <= 2


def drop_one_weight(path):
    save_file({name: each.clone() for name, each in load_file(path).items() if name != "conv_in.bias"}, path)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model_index.json", lambda path: path.write_text("{"), "model_index.json"),
        (UNET_WEIGHTS, lambda path: path.unlink(), "unet"),
        (UNET_WEIGHTS, lambda path: path.write_bytes(path.read_bytes()[:999]), "unet"),
        (UNET_WEIGHTS, drop_one_weight, "conv_in.bias"),
    ],
)
def test_a_damaged_folder_is_a_startup_error(copy, file, damage, cause):
    folder = copy("sd1")
    damage(folder / file)
    with pytest.raises(StartupError, match=cause):
        runner(folder, Role.DENOISE)


def test_the_engine_imports_no_torch():
    script = "import sys, node.engine.engine; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_pickled_weights_are_refused_with_how_to_convert(copy):
    folder = copy("sd1")
    torch.save(load_file(folder / UNET_WEIGHTS), (folder / UNET_WEIGHTS).with_suffix(".bin"))
    (folder / UNET_WEIGHTS).unlink()
    with pytest.raises(
        StartupError, match=r"unet of .* pickled weights \(diffusion_pytorch_model.bin\).*save_pretrained"
    ):
        runner(folder, Role.DENOISE)


@pytest.mark.parametrize(("part", "role"), [("text_encoder", Role.ENCODE), ("safety_checker", Role.VAE)])
def test_a_transformers_model_that_lacks_a_weight_is_refused(copy, part, role):
    folder = copy("sd-lenient")
    file = folder / part / "model.safetensors"
    weights = {key: weight.clone() for key, weight in load_file(file).items()}
    del weights[next(key for key in weights if key.endswith("fc1.weight"))]
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(StartupError, match=rf"its {part} lacks 1 weights, such as .*fc1.weight"):
        runner(folder, role)
