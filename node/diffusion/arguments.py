"""Checks an image request's arguments against what the model can do."""

import math

from adapter.card import ImageCard
from adapter.work import ImageWork

_OPTIONS = ("negative_prompt", "guidance_scale", "guidance_scale_2", "true_cfg_scale", "image", "mask", "strength")


def find_error(work: ImageWork, card: ImageCard) -> str | None:
    if bool(work.clip) != bool(card.video):
        return "this model makes videos; use /v1/videos" if card.video else "this model makes no videos"
    if work.clip and card.video and (work.clip.frames - 1) % card.video.frame_step:
        return f"num_frames is {work.clip.frames}; give a multiple of {card.video.frame_step}, plus 1"
    if card.needs_image and work.image is None:
        return "this model starts from a picture; give one"
    if work.width % card.size_multiple or work.height % card.size_multiple:
        return f"size is {work.width}x{work.height}; each side must be a multiple of {card.size_multiple}"
    if work.steps > card.max_steps:
        return f"num_inference_steps is {work.steps}; this model's sampler takes at most {card.max_steps}"
    for name in _OPTIONS:
        value = getattr(work, name)
        if value is not None and name not in card.options:
            return f"this model does not take {name}; leave it out"
        if isinstance(value, float) and not math.isfinite(value):
            return f"{name} is {value}; give a finite number"
    if work.strength is not None and not 0 <= work.strength <= 1:
        return f"strength is {work.strength}; give a number from 0 to 1"
    if work.mask is not None and work.image is None:
        return "there is a mask and no image; give the image to repaint"
    for name, pixels, channels in (("image", work.image, 3), ("mask", work.mask, 1)):
        if pixels is not None and len(pixels) != (size := work.width * work.height * channels):
            return f"{name} has {len(pixels)} bytes; at {work.width}x{work.height} it needs {size}"
    return None
