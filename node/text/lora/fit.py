"""Matches an adapter's layers to the model's, or says why it is not this model's."""

import re

from node.linear.lora.paging import Shapes
from node.settings import StartupError
from node.weights.lora.weights import LoraWeights, Update

# Text never passes a multimodal checkpoint's towers, so an adapter is served without what it does to them.
_TOWER = re.compile(r"(^|\.)(vision\w*|visual|audio\w*|multi_modal\w*|connector|embed_vision|embed_audio)\.")
_OUT_OF_REACH = re.compile(r"(^|\.)(lm_head|embed_\w+|experts|kv_b_proj|router|gate)(\.|$)")


def fit(weights: LoraWeights, shapes: Shapes, max_rank: int) -> dict[str, Update]:
    """The updates by the paths in `shapes`, which begin at the trunk. What comes before that differs among trainers."""
    fitted, root = dict[str, Update](), ""
    for path, update in weights.updates.items():
        if _TOWER.search(path):
            continue
        parts = path.split(".")
        own = next(filter(shapes.__contains__, (".".join(parts[first:]) for first in range(len(parts)))), None)
        if own is None and _OUT_OF_REACH.search(path):
            raise StartupError(
                f"It adapts {path}. Baton adapts linear layers, but not embeddings, the output head, experts, their "
                "router or latent attention's kv_b_proj. Train it without those, or merge it into its base."
            )
        if own is None or own in fitted:
            raise _other_base(weights, f"this model has no linear layer {path}")
        if (shape := (len(update.b), update.a.shape[1])) != shapes[own]:
            sizes = "{1} inputs and {0} outputs".format(*shape), "{1} and {0}".format(*shapes[own])
            raise _other_base(weights, f"its {path} has {sizes[0]}, and this model's has {sizes[1]}")
        if len(update.a) > max_rank:
            rank = weights.config.highest_rank
            raise StartupError(f"Its rank is {rank}, over the limit of {max_rank}. Give nodes --max-lora-rank {rank}.")
        fitted[own], root = update, path.removesuffix(own)
    if not fitted:
        raise StartupError("It adapts no layer of the text model.")
    if lacking := next((own for own in shapes if own not in fitted and weights.config.names(root + own)), None):
        raise _other_base(weights, f"it has no weights for {root}{lacking}, which its target_modules name")
    return fitted


def adapts_pictures(weights: LoraWeights) -> bool:
    """Whether it changes a layer that only pictures pass, which `fit` leaves out."""
    in_towers = (path for path in weights.updates if _TOWER.search(path) and "audio" not in path)
    return any(weights.updates[path].b.any() for path in in_towers)


def _other_base(weights: LoraWeights, evidence: str) -> StartupError:
    base = weights.config.base_model_name_or_path
    return StartupError(f"It is for another base model{f' ({base})' * bool(base)}: {evidence}.")
