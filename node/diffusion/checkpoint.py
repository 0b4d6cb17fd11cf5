"""Saves an image's denoising state as bytes, so that another rank can resume it.

diffusers' samplers have no way to save themselves, so a checkpoint holds each attribute that stepping has changed.
The rest is rebuilt from the request. The bytes pass through a router, so they hold only numbers, lists and tensors.
"""

from hashlib import sha256
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from node.diffusion.stage_output import Tensors, pack, take, unpack
from node.diffusion.trajectory import Trajectory

_Item = bool | int | float | str | None  # a string is a key into the checkpoint's tensors


class _Checkpoint(Struct):
    owner: bytes  # a digest of the request and the sampler's class
    done: int
    sampler: dict[str, _Item | list[_Item]]
    tensors: bytes


class _OpaqueState(Exception):
    """The sampler keeps something other than numbers and tensors."""


def save(trajectory: Trajectory) -> bytes | None:
    """None if the sampler's state cannot be written down; the image can then only start again."""
    tensors = {"latents": trajectory.latents, "generator": trajectory.generator.get_state()}
    fresh = trajectory.fresh_sampler
    sampler: dict[str, _Item | list[_Item]] = {}
    try:
        for name, value in vars(trajectory.sampler).items():
            if isinstance(value, list):  # samplers change their history in place, so always save it
                sampler[name] = [_write(item, tensors) for item in value]
            elif name not in fresh or value is not fresh[name]:
                sampler[name] = _write(value, tensors)
    except _OpaqueState:
        return None
    owner = _request_digest(trajectory)
    return msgspec.msgpack.encode(_Checkpoint(owner, trajectory.done, sampler, pack(tensors)))


def restore(trajectory: Trajectory, data: bytes) -> None:
    """Move a fresh trajectory to the checkpoint, or raise ValueError and leave it as it was."""
    try:
        checkpoint = msgspec.msgpack.decode(data, type=_Checkpoint)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is damaged: {error}") from error
    if checkpoint.owner != _request_digest(trajectory):
        raise ValueError("it belongs to another request or sampler")
    if not 0 <= checkpoint.done < trajectory.calls:
        raise ValueError(f"it stands at call {checkpoint.done} of {trajectory.calls}")
    tensors = unpack(checkpoint.tensors)
    like = trajectory.latents
    latents = take(tensors, "latents", tuple(like.shape)).to(like)
    state: dict[str, Any] = {}
    for name, value in checkpoint.sampler.items():
        if hasattr(type(trajectory.sampler), name) or name == "_internal_dict":  # methods, properties, the config
            raise ValueError(f"{name[:40]!r} is no part of a sampler's history")
        if isinstance(value, list):
            state[name] = [_read(item, tensors, like) for item in value]
        else:
            state[name] = _read(value, tensors, like)
    generator = torch.Generator("cpu")
    try:
        generator.set_state(take(tensors, "generator", tuple(generator.get_state().shape)))
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"its generator is damaged: {error}") from error
    vars(trajectory.sampler).update(state)
    trajectory.latents, trajectory.generator, trajectory.done = latents, generator, checkpoint.done


def _request_digest(trajectory: Trajectory) -> bytes:
    work = trajectory.work
    texts = (type(trajectory.sampler).__name__, work.prompt, work.negative_prompt)
    numbers = (work.seed, work.steps, trajectory.calls, work.guidance_scale, work.true_cfg_scale, work.strength)
    return sha256(msgspec.msgpack.encode((texts, numbers))).digest()


def _write(value: object, tensors: Tensors) -> _Item:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float):
        return value
    if not isinstance(value, Tensor):
        raise _OpaqueState
    name = str(len(tensors))
    tensors[name] = value
    return name


def _read(item: _Item, tensors: Tensors, latents: Tensor) -> object:
    if not isinstance(item, str):
        return item
    if item in tensors and tensors[item].ndim <= 1:  # timesteps and noise levels, which live on the CPU
        return tensors[item]
    return take(tensors, item, tuple(latents.shape)).to(latents.device)
