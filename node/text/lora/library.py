"""Gives a text model its adapters, which are peft's folders."""

import logging

from node.linear.lora.library import Fitted, LoraLibrary
from node.linear.lora.paging import Pager
from node.settings import LoraSettings, StartupError
from node.text.lora.fit import adapts_pictures, fit
from node.text.models.model import Model
from node.weights.lora.base_names import BaseName
from node.weights.lora.locate import Located, check_is_peft
from node.weights.lora.weights import read_lora

log = logging.getLogger("baton.rank")


def pager_of(model: Model) -> Pager:
    return Pager(model.lora_targets, model.kernels.device, model.part.paging_group)


def text_library(
    model: Model, folder: str, settings: LoraSettings, *, restarted: bool = False, text_only: set[str] | None = None
) -> LoraLibrary:
    """`folder` is the model's. `text_only` gets the digest of each adapter that would be wrong with pictures."""
    pager = pager_of(model)

    def read(name: str, located: Located) -> Fitted:
        check_is_peft(located)
        weights = read_lora(located.folder)
        updates = fit(weights, pager.shapes, settings.max_rank)
        if (trained_on := weights.config.base_model_name_or_path) and not settings.any_base:
            _check_base(name, trained_on, folder)
        if text_only is not None and adapts_pictures(weights):
            log.warning("The adapter %s changes the vision tower, so it is served for text alone.", name)
            text_only.add(weights.digest)
        return Fitted(weights.digest, updates)

    return LoraLibrary(pager, read, settings, restarted=restarted)


def _check_base(name: str, trained_on: str, folder: str) -> None:
    theirs, ours = BaseName.of(trained_on), BaseName.of(folder)
    if theirs.words == ours.words:
        return
    if theirs.on_hub and ours.on_hub:
        raise StartupError(
            f"It is for another base model ({trained_on}), though its shapes fit. "
            "To serve it all the same, give nodes --lora-any-base."
        )
    log.warning("The adapter %s fits the model in %s, but was trained on %r.", name, folder, trained_on)
