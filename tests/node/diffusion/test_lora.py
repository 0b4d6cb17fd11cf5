"""An image with an adapter is the one that diffusers draws after `load_lora_weights`. Any other adapter is refused."""

import json

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file

from adapter.roles import Role
from node.diffusion import deep_conv
from node.diffusion.lora.reader import PipelineLoraReader
from node.diffusion.packing import layers
from node.settings import StartupError
from node.weights.lora.locate import locate_lora
from node.weights.lora.weights import digest_of
from node.weights.pipeline_folder import PipelineFolder
from tests.node.diffusion.adapters import ATTENTION, adapted, kohya, kohya_shapes, save_diffusers, write
from tests.node.diffusion.pipelines import difference, reference
from tests.node.diffusion.ranks import PHOTO, work

CLIP = ["q_proj", "v_proj", "fc2"]
Q = "down_blocks.1.attentions.0.transformer_blocks.0.attn1.to_q"
KOHYA_Q = "lora_unet_" + Q.replace(".", "_")


def assert_draws_as_diffusers(ranks, base, file, each):
    expected = reference(base, each, lora=file)
    assert difference(expected, reference(base, each)) > 8, "the adapter hardly shows"
    assert difference(ranks.draw([each])[0], expected) <= 1


def kohya_sd1(base, **options):
    """It has text-encoder layers, and convolutions of 1x1 and 3x3, with and without a stride."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base)
    shapes = kohya_shapes(pipeline.unet, "lora_unet_", ("attentions", "resnets", "samplers"))
    return kohya(shapes | kohya_shapes(pipeline.text_encoder, "lora_te_text_model_", ("layers",)), **options)


def kohya_sdxl(base):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base)
    original = {"down_blocks.1.attentions.0": "input_blocks.3.1", "mid_block.attentions.0": "middle_block.1"}
    shapes = kohya_shapes(pipeline.unet, "lora_unet_", tuple(original), original)
    shapes |= kohya_shapes(pipeline.text_encoder, "lora_te1_text_model_", ("layers",))
    return kohya(shapes | kohya_shapes(pipeline.text_encoder_2, "lora_te2_", ("layers",)))


def kohya_flux(base):
    shapes = {"img_attn_qkv": (48, 16), "txt_attn_proj": (16, 16), "img_mlp_0": (64, 16), "img_mod_lin": (96, 16)}
    return kohya({f"lora_unet_double_blocks_0_{name}": shape for name, shape in shapes.items()}, alpha=8.0)


def comfy_qwen(base):
    shapes = {"attn.to_v": (16, 16), "attn.to_out.0": (16, 16), "img_mlp.net.2": (16, 64)}
    return kohya({f"diffusion_model.transformer_blocks.1.{name}": shape for name, shape in shapes.items()}, alpha=16.0)


@pytest.mark.parametrize(("name", "make"), [("sdxl", kohya_sdxl), ("flux-dev", kohya_flux), ("qwen-image", comfy_qwen)])
def test_the_layouts_of_other_trainers(checkpoint, tmp_path, name, make):
    base = checkpoint(name)
    file = write(tmp_path / "style.safetensors", make(base))
    assert_draws_as_diffusers(adapted(base, file), base, file, work(steps=2))


@pytest.mark.parametrize(
    ("name", "targets", "config", "settings"),
    [
        ("sd3", {"transformer": [*ATTENTION, "pos_embed.proj"], "text_encoder_2": CLIP}, {"use_rslora": True}, {}),
        ("flux-dev", {"transformer": [*ATTENTION, "x_embedder", "proj_out"]}, {}, {"kernels": "torch"}),
        ("sd2", {"unet": ATTENTION}, {"rank_pattern": {"to_v": 7}, "alpha_pattern": {"to_out.0": 9}}, {}),
    ],
)
def test_what_diffusers_saves(checkpoint, tmp_path, monkeypatch, name, targets, config, settings):
    monkeypatch.setattr(layers, "_TOKENS_PER_CALL", 50)
    base = checkpoint(name)
    file = save_diffusers(tmp_path, base, targets, **config)
    assert_draws_as_diffusers(adapted(base, tmp_path, **settings), base, file, work(steps=2))


def test_each_stage_applies_its_part_and_adapters_take_turns_with_the_base(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(deep_conv, "_LARGE", 0)
    base = checkpoint("sd1")
    files = [write(tmp_path / f"{n}.safetensors", kohya_sd1(base, rank=3 + n, seed=n)) for n in range(2)]
    ranks = adapted(base, *files, roles=(Role.ENCODE, Role.DENOISE, Role.VAE))
    assert ranks.digests == [ranks.digests[0]] * 3 and len(set(ranks.digests[0])) == 2
    for ranks.lora, file in enumerate(files):
        digest = ranks.digests[0][ranks.lora]
        assert_draws_as_diffusers(ranks, base, file, work(steps=2, lora=digest))
    assert_draws_as_diffusers(ranks, base, file, work(steps=3, lora=digest, image=PHOTO))
    ranks.lora = None
    assert difference(ranks.draw([work(steps=2)])[0], reference(base, work(steps=2))) <= 1


def test_a_pipeline_that_runs_whole_takes_what_peft_saves(checkpoint, tmp_path):
    base = checkpoint("pixart")
    pipeline, config = diffusers.DiffusionPipeline.from_pretrained(base), {"r": 4, "lora_alpha": 16}
    torch.manual_seed(0)
    config = peft.LoraConfig(**config, target_modules=ATTENTION, init_lora_weights=False)
    model = peft.get_peft_model(pipeline.transformer, config)
    model.save_pretrained(tmp_path / "lora")
    model.merge_and_unload()
    pipeline.save_pretrained(tmp_path / "merged")
    expected = reference(tmp_path / "merged", each := work(steps=2))
    assert difference(expected, reference(base, each)) > 8
    assert difference(adapted(base, tmp_path / "lora").draw([each])[0], expected) <= 1


@pytest.fixture(scope="module")
def read(checkpoint):
    readers = {name: PipelineLoraReader(PipelineFolder(checkpoint(name)), 16) for name in ("sd1", "flux-dev")}
    return lambda path, name="sd1": readers[name].read(locate_lora(str(path)))


def test_the_digest_follows_what_an_adapter_computes_and_not_its_layout(read, tmp_path):
    tensors = kohya({KOHYA_Q: (32, 32)}, alpha=4.0)
    down, up = (tensors[f"{KOHYA_Q}.lora_{half}.weight"] for half in ("down", "up"))
    layouts = [
        tensors,
        {f"unet.{Q}.lora_A.weight": down, f"unet.{Q}.lora_B.weight": up},
        {f"{Q}.lora_A.default.weight": down, f"{Q}.lora_B.default.weight": up},
        {f"unet.{Q}.lora.down.weight": down, f"unet.{Q}.lora.up.weight": up},
        tensors | {f"{KOHYA_Q}.alpha": torch.tensor(-3)},
    ]
    *same, other = (digest_of(read(write(tmp_path / "a.safetensors", each))) for each in layouts)
    assert len(set(same)) == 1 and other not in same


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({f"{KOHYA_Q}.dora_scale": torch.ones(32)}, "DoRA"),
        ({f"{KOHYA_Q}.hada_w1_a": torch.ones(32, 4)}, "LoHa"),
        ({f"{KOHYA_Q}.lora_mid.weight": torch.ones(4, 4)}, "can't read it as an adapter of a StableDiffusionPipeline"),
        ({f"{KOHYA_Q}.lora_up.weight": torch.full((32, 4), torch.inf)}, "NaN or infinite"),
        ({f"{KOHYA_Q}.lora_up.weight": torch.ones(32, 4).char()}, "torch.int8"),
        ({f"{KOHYA_Q}.lora_up.weight": torch.ones(32)}, "another base model"),
        ({f"{KOHYA_Q}.alpha": torch.ones(2)}, "which no LoRA adapter holds"),
        (kohya({KOHYA_Q: (32, 48)}), "are [4, 48] and [32, 4], and this model's layer is [32, 32]"),
        (kohya({KOHYA_Q: (32, 32)}, rank=17), "--max-lora-rank 17"),
        (kohya({"lora_te2_text_model_encoder_layers_0_mlp_fc1": (48, 32)}), "It adapts text_encoder_2."),
    ],
)
def test_a_bad_adapter_is_refused_with_the_cause(read, tmp_path, more, cause):
    with pytest.raises(StartupError) as raised:
        read(write(tmp_path / "a.safetensors", kohya({KOHYA_Q: (32, 32)}) | more))
    assert cause in str(raised.value)


def test_what_a_converter_would_drop_is_refused_unless_it_is_all_zeros(read, tmp_path):
    t5 = kohya({"lora_te3_encoder_block_0_layer_0_SelfAttention_q": (8, 32)})
    with pytest.raises(StartupError, match="no place in this model for 2 of its 10 tensors, such as lora_te3_"):
        read(write(tmp_path / "a.safetensors", kohya_flux(None) | t5), "flux-dev")
    zeros = {key: 0 * tensor for key, tensor in t5.items()}
    assert len(read(write(tmp_path / "a.safetensors", kohya_flux(None) | zeros), "flux-dev")) == 6


def test_the_config_in_a_files_header_is_checked_as_pefts_is(read, checkpoint, tmp_path):
    tensors = load_file(save_diffusers(tmp_path, checkpoint("sd1"), {"unet": ["to_q"]}))
    for header, cause in [
        (json.dumps({"unet.r": 5}), "have rank 4, but its config says 5"),
        (json.dumps({"unet.r": 4, "unet.init_lora_weights": "pissa"}), "changes the base's weights"),
        ("[1]", "is no JSON object"),
    ]:
        with pytest.raises(StartupError, match=cause):
            read(write(tmp_path / "a.safetensors", tensors, lora_adapter_metadata=header))
    with pytest.raises(StartupError, match=r"lora_B\.bias, which is no layer's"):
        read(write(tmp_path / "a.safetensors", tensors | {f"unet.{Q}.lora_B.bias": torch.ones(32)}))
