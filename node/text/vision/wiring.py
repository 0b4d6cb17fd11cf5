"""Tries a tower on one picture, to learn how its model hands pictures to its trunk, and how fast it is."""

import time
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from node.kernels.pictures import Wiring
from node.text.models.transformers.definition import Unsupported
from node.text.vision.tower import Processed, Tower, TrunkCall

TRIAL_SIZE = 448, 112  # a processor that cuts pictures into tiles makes few of this
# The trunk works out its inputs for each layer itself, from the filler.
_UNDERSTOOD = ("inputs_embeds", "position_ids", "attention_mask", "per_layer_inputs")


def try_tower(tower: Tower) -> tuple[Wiring, float]:
    """Gives its wiring, and the tokens that it encodes in a second. Raises `Unsupported`."""
    processed = tower.process(Image.linear_gradient("L").convert("RGB").resize(TRIAL_SIZE))
    if tower.kernels.device.type == "cpu":
        call, seconds = _run_shortened(tower, processed)
    else:
        tower.run(processed)  # compiles kernels
        began, call = time.perf_counter(), tower.run(processed)
        call.arguments["inputs_embeds"].cpu()
        seconds = time.perf_counter() - began
    return _read_wiring(call, processed, tower.format.slot), processed.expansion.length / seconds


def _run_shortened(tower: Tower, processed: Processed) -> tuple[TrunkCall, float]:
    """A whole tower can take a CPU a minute. A layer like the one before repeats its output, and counts its time."""
    latest: dict[object, tuple[Any, float]] = {}
    skipped_seconds = 0.0

    def shortened(layer: nn.Module) -> Callable[..., Any]:
        forward = layer.forward

        def run(*arguments: Any, **options: Any) -> Any:
            nonlocal skipped_seconds
            key = type(layer), *(each.shape for each in (*arguments, *options.values()) if isinstance(each, Tensor))
            if key in latest:
                skipped_seconds += latest[key][1]
            else:
                began = time.perf_counter()
                latest[key] = forward(*arguments, **options), time.perf_counter() - began
            return latest[key][0]

        return run

    layers = [module for module in tower.modules if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers:
        vars(layer)["forward"] = shortened(layer)
    began, call = time.perf_counter(), tower.run(processed)
    for layer in layers:
        del vars(layer)["forward"]
    return call, time.perf_counter() - began + skipped_seconds


def _read_wiring(call: TrunkCall, processed: Processed, slot: int) -> Wiring:
    arguments, is_slot = call.arguments, processed.inputs["input_ids"][0] == slot
    embeddings = arguments["inputs_embeds"][0].cpu()
    if embeddings[~is_slot].any():  # the stand-in for the trunk's embedding gives zeros
        raise Unsupported("its pictures change the embeddings of other tokens")
    _check_positions(arguments.get("position_ids"), processed)
    found: dict[str, Any] = {}
    for name, value in arguments.items():
        if name in _UNDERSTOOD or not isinstance(value, Tensor | list | tuple):
            continue
        if isinstance(value, Tensor) and value.dtype == torch.bool and value.cpu().equal(is_slot[None]):
            found["mask_argument"] = name
        elif not isinstance(value, Tensor) and {each.shape for each in value} == {embeddings[is_slot].shape}:
            found |= {"deep_argument": name, "deep_layers": len(value)}
        elif not (isinstance(value, Tensor) and name in processed.inputs):  # else it is only passed along
            raise Unsupported(f"its text model takes pictures as {name}")
    masks = arguments.get("attention_mask")
    full, sliding = (
        _is_bidirectional(masks.get(kind) if isinstance(masks, dict) else masks, is_slot)
        for kind in ("full_attention", "sliding_attention")
    )
    filler, width, axes = int(call.looked_up[0, processed.start]), embeddings.shape[1], len(processed.positions)
    return Wiring(slot=slot, filler=filler, width=width, axes=axes, bidirectional=(full, sliding), **found)


def _check_positions(given: Tensor | None, processed: Processed) -> None:
    axes, count = processed.positions.shape
    numbers = torch.arange(count)[None]
    expected, used = processed.positions if axes else numbers, numbers if given is None else given.cpu()
    after = expected[:, processed.end :] == numbers[:, processed.end :] + processed.expansion.shift
    if not used.reshape(-1, count)[-len(expected) :].equal(expected) or not after.all():
        raise Unsupported("it numbers its positions in a way of its own")


def _is_bidirectional(mask: Tensor | None, is_slot: Tensor) -> bool:
    """`mask` is added to the scores. Anything but a whole mask leaves the trunk to make its usual, causal one."""
    if mask is None or mask.dim() < 4:
        return False
    sees_later = (mask[0, 0].cpu() == 0).triu(1)
    run = (~is_slot).cumsum(0)
    within_runs = ((run[:, None] == run) & is_slot[:, None] & is_slot).triu(1)
    if sees_later.any() and not sees_later.equal(within_runs):
        raise Unsupported("its prompt attends both ways, and not only within a picture")
    return bool(sees_later.any())
