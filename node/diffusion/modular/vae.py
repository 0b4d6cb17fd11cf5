"""The two vae stages. Wan's VAE is causal in time, so a video goes through it a latent frame at a time.

The frames are then exactly those of one call, the memory does not grow with their number, and other work can run
between two pieces. Any other VAE takes one step.
"""

import copy
from collections.abc import Callable
from contextlib import closing
from itertools import count
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from diffusers.modular_pipelines.wan.decoders import WanVaeDecoderStep
from torch import Tensor

from adapter.results import Picture
from node.diffusion.modular.call import Call
from node.diffusion.modular.pausing import pause
from node.diffusion.step import OVERFLOW, ImageResult
from node.diffusion.video_writer import VideoWriter


def encode(call: Call) -> ImageResult:
    vae = call.pipeline.vae
    if isinstance(call.pipeline.vae, AutoencoderKLWan):
        pieces, calls = ((call.work.frames or 1) - 1) // vae.config.scale_factor_temporal + 1, count()

        def encoder(*arguments: Any, **cache: Any) -> Any:
            if done := next(calls):
                pause(ImageResult(done=done, left=max(1, pieces - done)))
            return vae.encoder(*arguments, **cache)

        _override(call, encoder=encoder)
    call.run(call.blocks)
    return ImageResult(stage_output=call.stage_output())


def decode(call: Call) -> ImageResult:
    if (clip := call.work.clip) is None:
        call.run(call.blocks)
        picture = call.state.get("images")[0].convert("RGB")
        return ImageResult(picture=Picture(picture.width, picture.height, picture.tobytes()))
    with closing(VideoWriter(clip, torch.get_num_threads())) as writer:
        if in_pieces := isinstance(call.blocks[-1], WanVaeDecoderStep):
            vae, processor = call.pipeline.vae, call.pipeline.video_processor

            def write(piece: Tensor) -> None:
                for frame in processor.postprocess_video(piece, "pil")[0]:
                    writer.write(frame)

            _override(call, decode=lambda latents, **_: (_decode_in_pieces(vae, latents, write),))
        call.run(call.blocks)
        for frame in () if in_pieces else call.state.get("videos")[0]:
            writer.write(frame)
        pieces = call.state.get("latents").shape[2] if in_pieces else 1
        return ImageResult(video=writer.finish(), done=pieces)


def _override(call: Call, **attributes: Any) -> None:
    """Gives the call a VAE of its own, which shares the weights but not the frames that it caches."""
    call.pipeline.vae = copy.copy(call.pipeline.vae)
    vars(call.pipeline.vae).update(attributes)


def _decode_in_pieces(vae: Any, latents: Tensor, write: Callable[[Tensor], None]) -> Tensor:
    """`latents` is [1, channels, frames, height, width]. Returns the last frame, for the block to finish with."""
    cache: list[Any] = [None] * vae._cached_conv_counts["decoder"]  # the last inputs of each convolution
    pieces = latents.split(1, dim=2)
    for index, piece in enumerate(pieces):
        if index:
            pause(ImageResult(done=index, left=len(pieces) - index))
        pixels: Tensor = vae.decoder(vae.post_quant_conv(piece), feat_cache=cache, feat_idx=[0], first_chunk=not index)
        if not pixels.isfinite().all():
            raise ValueError(OVERFLOW)
        pixels = unpatchify(pixels, vae.config.patch_size or 1).clamp(-1, 1)
        write(pixels)
    return pixels[:, :, -1:]
