"""Tiny checkpoints of the real architectures with seeded random weights, and diffusers' own image for a work.

Each `save_*` fills a folder and returns it. Every VAE scales by 4, so code that assumes 8 fails; the default
picture of the UNet families is 64x64, which is 16x16 latents.
"""

import json
import string
from functools import cache
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import pre_tokenizers

from adapter.results import Picture
from adapter.work import ImageWork

WIDTH = 32  # of every text encoder
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())


def save_stable_diffusion(
    folder: Path, *, version: int = 1, inpainting: bool = False, safety_checker: str | None = None
) -> Path:
    """`safety_checker` is "strict", which flags every image, or "lenient", which flags none."""
    torch.manual_seed(0)
    if version == 1:
        scheduler = diffusers.PNDMScheduler(**BETAS, skip_prk_steps=True, steps_offset=1)
        unet = _unet(in_channels=9 if inpainting else 4)
    else:
        scheduler = diffusers.DDIMScheduler(**BETAS, prediction_type="v_prediction", clip_sample=False, steps_offset=1)
        unet = _unet(use_linear_projection=True, upcast_attention=True, attention_head_dim=(2, 4))
    pipeline = diffusers.StableDiffusionInpaintPipeline if inpainting else diffusers.StableDiffusionPipeline
    pipeline(
        vae=_vae(),
        text_encoder=_clip(),
        tokenizer=_clip_tokenizer(),
        unet=unet,
        scheduler=scheduler,
        **_safety(safety_checker),
    ).save_pretrained(folder)
    if version == 2:  # an old config, which the pipeline's constructor corrects
        edit_json(folder / "scheduler/scheduler_config.json", steps_offset=0, clip_sample=True)
    return folder


def save_lcm(folder: Path) -> Path:
    torch.manual_seed(0)
    diffusers.LatentConsistencyModelPipeline(
        vae=_vae(),
        text_encoder=_clip(),
        tokenizer=_clip_tokenizer(),
        unet=_unet(time_cond_proj_dim=16),
        scheduler=diffusers.LCMScheduler(**BETAS),
        **_safety(None),
    ).save_pretrained(folder)
    return folder


def save_sdxl(folder: Path, *, inpainting: bool = False, latent_moments: bool = False) -> Path:
    torch.manual_seed(0)
    moments = {"latents_mean": [-0.3, 0.2, 0.1, 0.4], "latents_std": [1.2, 0.8, 1.1, 0.9]} if latent_moments else {}
    unet = _unet(
        in_channels=9 if inpainting else 4,
        cross_attention_dim=2 * WIDTH,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + WIDTH,
    )
    pipeline = diffusers.StableDiffusionXLInpaintPipeline if inpainting else diffusers.StableDiffusionXLPipeline
    pipeline(
        vae=_vae(scaling_factor=0.13025, **moments),
        text_encoder=_clip(),
        text_encoder_2=_clip(projected=True),
        tokenizer=_clip_tokenizer(),
        tokenizer_2=_clip_tokenizer(),
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(**BETAS, timestep_spacing="leading", steps_offset=1),
    ).save_pretrained(folder)
    return folder


def save_sd3(folder: Path, *, t5: bool = True) -> Path:
    torch.manual_seed(0)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=16,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=3 * WIDTH,
        caption_projection_dim=16,
        pooled_projection_dim=2 * WIDTH,
        pos_embed_max_size=24,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=_flow_vae(scaling_factor=1.5305, shift_factor=0.0609),
        text_encoder=_clip(projected=True),
        tokenizer=_clip_tokenizer(),
        text_encoder_2=_clip(projected=True),
        tokenizer_2=_clip_tokenizer(),
        text_encoder_3=_t5(3 * WIDTH) if t5 else None,
        tokenizer_3=_t5_tokenizer() if t5 else None,
    ).save_pretrained(folder)
    return folder


def save_flux(folder: Path, *, schnell: bool = False) -> Path:
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=1,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        guidance_embeds=not schnell,
        axes_dims_rope=(4, 6, 6),
    )
    shift = {"shift": 1.0} if schnell else {"shift": 3.0, "use_dynamic_shifting": True}
    diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**shift),
        vae=_flow_vae(scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=_clip(),
        tokenizer=_clip_tokenizer(),
        text_encoder_2=_t5(WIDTH),
        tokenizer_2=_t5_tokenizer(),
        transformer=transformer,
    ).save_pretrained(folder)
    return folder


def save_qwen_image(folder: Path) -> Path:
    torch.manual_seed(0)
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocab = {token: index for index, token in enumerate([*BYTES, *specials])}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            **_layers(),
            "vocab_size": len(vocab),
            "num_key_value_heads": 1,
            "rope_parameters": rope,
            "bos_token_id": 256,
            "eos_token_id": 258,
        },
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        num_layers=2, attention_head_dim=16, num_attention_heads=1, joint_attention_dim=WIDTH, axes_dims_rope=(4, 6, 6)
    )
    for block in transformer.transformer_blocks:  # or else the prompt, and so guidance, would hardly show
        block.attn.add_v_proj.weight.data *= 30
    diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02
        ),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=8, dim_mult=[1, 1, 2], num_res_blocks=1, temperal_downsample=[False, True]
        ),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=transformers.Qwen2Tokenizer(vocab=vocab, merges=[], extra_special_tokens=specials[1:]),
        transformer=transformer,
    ).save_pretrained(folder)
    return folder


def save_pixart(folder: Path) -> Path:
    """A pipeline that Baton has no family for. It draws at 256x256 and resizes."""
    torch.manual_seed(0)
    transformer = diffusers.PixArtTransformer2DModel(
        sample_size=32,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        cross_attention_dim=16,
        caption_channels=WIDTH,
    )
    diffusers.PixArtSigmaPipeline(
        tokenizer=_t5_tokenizer(),
        text_encoder=_t5(WIDTH),
        vae=_vae(levels=4),
        transformer=transformer,
        scheduler=diffusers.DPMSolverMultistepScheduler(),
    ).save_pretrained(folder)
    return folder


def edit_json(path: Path, **changes) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def set_sampler(folder: Path, class_name: str, **config) -> Path:
    """Swap the folder's scheduler, as `from_config` does."""
    edit_json(folder / "model_index.json", scheduler=["diffusers", class_name])
    path = folder / "scheduler/scheduler_config.json"
    getattr(diffusers, class_name).from_config(json.loads(path.read_text()), **config).save_config(path.parent)
    return folder


def reference(
    folder: Path, work: ImageWork, dtype: torch.dtype = torch.float32, lora: Path | None = None
) -> np.ndarray:
    """What diffusers draws for this work alone: height x width x RGB. `lora` is an adapter's file."""
    size = (work.width, work.height)
    names = ("negative_prompt", "guidance_scale", "true_cfg_scale", "strength")
    arguments = {name: getattr(work, name) for name in names if getattr(work, name) is not None}
    arguments |= {"width": work.width, "height": work.height}
    kind = ""
    if work.image is not None:
        kind, arguments["image"] = "Img2Img", Image.frombytes("RGB", size, work.image)
    if work.mask is not None:
        kind, arguments["mask_image"] = "Inpaint", Image.frombytes("L", size, work.mask)
    pipeline = _pipeline(folder, kind, dtype, lora)
    # A sampler's begin index outlives the call that set it.
    pipeline.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config)
    generator = torch.Generator("cpu").manual_seed(work.seed)
    output = pipeline(prompt=work.prompt, num_inference_steps=work.steps, generator=generator, **arguments)
    return np.asarray(output.images[0])


def difference(picture: Picture | np.ndarray, expected: np.ndarray) -> int:
    """The largest gap between two pixels, out of 255."""
    if isinstance(picture, Picture):
        picture = np.frombuffer(picture.pixels, np.uint8).reshape(picture.height, picture.width, 3)
    assert picture.shape == expected.shape
    return int(np.abs(picture.astype(int) - expected).max())


@cache
def _pipeline(folder: Path, kind: str, dtype: torch.dtype, lora: Path | None):
    if kind:
        base = _pipeline(folder, "", dtype, lora)
        name = type(base).__name__.removesuffix("Pipeline").removesuffix("Inpaint")
        pipeline = getattr(diffusers, f"{name}{kind}Pipeline")(**base.components)
    else:
        index = json.loads((folder / "model_index.json").read_text())
        absent = {name: None for name, entry in index.items() if entry == [None, None]}
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype, **absent)
        if lora:
            pipeline.load_lora_weights(lora.parent, weight_name=lora.name)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _layers() -> dict:
    return {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def _unet(**config):
    defaults = {
        "sample_size": 16,
        "block_out_channels": (16, 32),
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "cross_attention_dim": WIDTH,
        "attention_head_dim": 2,
    }
    return diffusers.UNet2DConditionModel(**defaults | config)


def _vae(levels: int = 3, **config):
    return diffusers.AutoencoderKL(
        block_out_channels=(8,) * levels,
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        norm_num_groups=4,
        **config,
    )


def _flow_vae(**config):
    return _vae(latent_channels=16, use_quant_conv=False, use_post_quant_conv=False, **config)


def _clip(projected: bool = False):
    # Published configs name 2 as the end token, so the model pools at the highest token id instead.
    config = transformers.CLIPTextConfig(
        **_layers(), vocab_size=2 * len(BYTES) + 2, projection_dim=WIDTH, bos_token_id=0, eos_token_id=2
    )
    return (transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel)(config)


def _clip_tokenizer():
    tokens = [*BYTES, *(f"{byte}</w>" for byte in BYTES), "<|startoftext|>", "<|endoftext|>"]
    vocab = {token: index for index, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77)


def _t5(width: int):
    config = transformers.T5Config(
        vocab_size=128, d_model=width, d_kv=8, d_ff=32, num_layers=1, num_heads=1, feed_forward_proj="gated-gelu"
    )
    return transformers.T5EncoderModel(config)


def _t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_letters, *string.digits, *string.punctuation]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512)


def _safety(kind: str | None) -> dict:
    if kind is None:
        return {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    vision = {**_layers(), "image_size": 32, "patch_size": 16}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=vision, projection_dim=8))
    checker.concept_embeds_weights.fill_({"strict": -2.0, "lenient": 2.0}[kind])  # thresholds for a cosine
    extractor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    return {"safety_checker": checker, "feature_extractor": extractor}
