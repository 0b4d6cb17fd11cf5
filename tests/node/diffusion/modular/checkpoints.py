"""Tiny checkpoints of the pipelines that run as modular blocks, and what diffusers' ordinary pipeline makes of a work.

Each has only a model_index.json, as the published ones do.
"""

import json
from functools import cache
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from adapter.work import ImageWork
from node.weights.processor import load_processor
from tests.node.diffusion.pipelines import BYTES, WIDTH, _flow_vae, _layers, _t5, _t5_tokenizer, save_qwen_image

TEMPLATE = "{% for m in messages %}{{ m.content if m.content is string else m.content[0].text }}{% endfor %}."
SPECIALS = ["<|endoftext|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
SPECIALS += ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]


def save_wan(folder: Path, *, image: bool = False, experts: bool = False, dense: bool = False, **vae) -> Path:
    """Wan 2.1; with `experts`, Wan 2.2's two denoisers; with `dense`, its 5B model, whose VAE also patches."""
    torch.manual_seed(0)
    sees = image and not experts

    def transformer():
        sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "freq_dim": 16, "ffn_dim": 32, "num_layers": 1}
        tower = {"image_dim": WIDTH, "added_kv_proj_dim": 24} if sees else {}
        return diffusers.WanTransformer3DModel(in_channels=36 if image else 16, text_dim=WIDTH, **sizes, **tower)

    if dense:
        vae |= {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    text = transformers.UMT5Config(vocab_size=128, d_model=WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=1)
    parts = {
        "tokenizer": _t5_tokenizer(),
        "text_encoder": transformers.UMT5EncoderModel(text),
        "vae": diffusers.AutoencoderKLWan(**{"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1} | vae),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        "transformer": transformer(),
        "expand_timesteps": dense,
    }
    parts["transformer"].condition_embedder.text_embedder.linear_2.weight.data *= 30  # or the prompt would hardly show
    if experts:
        parts |= {"transformer_2": transformer(), "boundary_ratio": 0.875}
    if sees:
        parts["image_encoder"] = transformers.CLIPVisionModel(
            transformers.CLIPVisionConfig(**_layers(), image_size=32, patch_size=2)
        )
        parts["image_processor"] = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    (diffusers.WanImageToVideoPipeline if image else diffusers.WanPipeline)(**parts).save_pretrained(folder)
    return folder


def save_ltx(folder: Path) -> Path:
    """Baton has no line of code for it."""
    torch.manual_seed(0)
    widths, depths = (8,) * 4, (1,) * 5
    diffusers.LTXPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLLTXVideo(
            latent_channels=8,
            block_out_channels=widths,
            decoder_block_out_channels=widths,
            layers_per_block=depths,
            decoder_layers_per_block=depths,
            timestep_conditioning=True,
        ),
        text_encoder=_t5(WIDTH),
        tokenizer=_t5_tokenizer(),
        transformer=diffusers.LTXVideoTransformer3DModel(
            8,
            8,
            num_attention_heads=2,
            attention_head_dim=8,
            cross_attention_dim=16,
            num_layers=1,
            caption_channels=WIDTH,
        ),
    ).save_pretrained(folder)
    return folder


def save_flux2(folder: Path, *, klein: bool = False) -> Path:
    """Its text encoder is deep enough for the layers that it reads. Klein is the base model, which takes guidance."""
    torch.manual_seed(0)
    text = _text(hidden_size=8, intermediate_size=8, num_hidden_layers=30, num_attention_heads=1)
    levels = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=4, **levels)
    vae.bn.running_mean.normal_()
    transformer = diffusers.Flux2Transformer2DModel(
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=1,
        joint_attention_dim=24,
        axes_dims_rope=(4,) * 4,
        guidance_embeds=not klein,
    )
    transformer.transformer_blocks[0].attn.add_v_proj.weight.data *= 100  # or the prompt would hardly show
    parts = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True), vae
    if klein:
        encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**text))
        diffusers.Flux2KleinPipeline(*parts, encoder, _tokenizer(), transformer).save_pretrained(folder)
        return folder
    vision = {"model_type": "pixtral", **_layers(), "image_size": 32}
    config = transformers.Mistral3Config(text_config={"model_type": "mistral", **text}, vision_config=vision)
    encoder = transformers.Mistral3ForConditionalGeneration(config)
    diffusers.Flux2Pipeline(*parts, encoder, _tokenizer(), transformer).save_pretrained(folder)
    return _add_processor(folder, "tokenizer", "Pixtral")


def save_z_image(folder: Path) -> Path:
    torch.manual_seed(0)
    transformer = diffusers.ZImageTransformer2DModel(
        dim=32, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=WIDTH, axes_dims=[8, 4, 4]
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        token.data.normal_()
    diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=_flow_vae(levels=4, scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**_text())),
        tokenizer=_tokenizer(),
        transformer=transformer,
    ).save_pretrained(folder)
    return folder


def save_qwen_image_edit(folder: Path) -> Path:
    save_qwen_image(folder)
    tokenizer = _tokenizer()
    ids = dict(zip(SPECIALS, tokenizer.convert_tokens_to_ids(SPECIALS), strict=True))
    config = transformers.AutoConfig.from_pretrained(folder / "text_encoder")
    config.text_config.vocab_size, config.image_token_id = len(tokenizer), ids["<|image_pad|>"]
    config.vision_start_token_id, config.vision_end_token_id = ids["<|vision_start|>"], ids["<|vision_end|>"]
    transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(folder / "text_encoder")
    return _add_processor(folder, "processor", "Qwen2VL", _class_name="QwenImageEditPipeline")


def _add_processor(folder: Path, name: str, family: str, **index) -> Path:
    """Written by hand, since these processors can't be made without torchvision."""
    _tokenizer().save_pretrained(folder / name)
    config = {"processor_class": f"{family}Processor", "image_processor_type": f"{family}ImageProcessor"}
    (folder / name / "preprocessor_config.json").write_text(json.dumps(config))
    path = folder / "model_index.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | index | {name: ["transformers", f"{family}Processor"]}))
    return folder


def _text(**changes) -> dict:
    return _layers() | {"vocab_size": len(BYTES) + len(SPECIALS), "num_key_value_heads": 1, "head_dim": 4} | changes


def _tokenizer():
    vocab = {token: index for index, token in enumerate([*BYTES, *SPECIALS])}
    return transformers.Qwen2Tokenizer(
        vocab=vocab, merges=[], extra_special_tokens=SPECIALS[1:], chat_template=TEMPLATE
    )


def reference(folder: Path, work: ImageWork, kind: str = "") -> np.ndarray:
    """[frames,] height, width, RGB. `kind` names another of diffusers' pipelines for the same models."""
    names = ("negative_prompt", "guidance_scale", "guidance_scale_2", "true_cfg_scale", "strength")
    arguments = {name: getattr(work, name) for name in names if getattr(work, name) is not None}
    arguments |= {"width": work.width, "height": work.height, "num_inference_steps": work.steps}
    if work.image is not None:
        arguments["image"] = Image.frombytes("RGB", (work.width, work.height), work.image)
    if work.clip:
        arguments["num_frames"] = work.clip.frames
    pipeline = getattr(diffusers, kind)(**_pipeline(folder).components) if kind else _pipeline(folder)
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator("cpu").manual_seed(work.seed)
    return np.asarray(pipeline(prompt=work.prompt, generator=generator, output_type="pil", **arguments)[0][0])


@cache
def _pipeline(folder: Path):
    joined = (
        path.parent for path in folder.glob("*/preprocessor_config.json") if path.with_name("tokenizer.json").exists()
    )
    processors = {path.name: load_processor(path, remote=False) for path in joined}
    return diffusers.DiffusionPipeline.from_pretrained(folder, **processors)
