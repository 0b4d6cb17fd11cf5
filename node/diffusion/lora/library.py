"""Gives a pipeline's rank its adapters."""

import logging
import tempfile
from collections import Counter
from pathlib import Path

from safetensors.torch import save_file

from node.diffusion.lora.reader import PipelineLoraReader
from node.diffusion.packing.packing import Packing
from node.linear.lora.library import Fitted, LoraLibrary, Updates
from node.linear.lora.paging import Pager
from node.settings import LoraSettings
from node.weights.lora.locate import Located
from node.weights.lora.weights import Update, digest_of, map_copy

log = logging.getLogger("baton.rank")


def pager_of(packing: Packing) -> Pager:
    return Pager(packing.lora_targets, packing.device, packing.paging_group)


def pipeline_library(packing: Packing, settings: LoraSettings, *, restarted: bool = False) -> LoraLibrary:
    pager, reader = pager_of(packing), PipelineLoraReader(packing.folder, settings.max_rank)

    def read(name: str, located: Located) -> Fitted:
        updates = reader.read(located)
        counts = Counter(path.partition(".")[0] for path in updates)
        log.info("the adapter %s changes %s", name, ", ".join(f"{n} layers of {part}" for part, n in counts.items()))
        return Fitted(digest_of(updates), _on_disk({path: updates[path] for path in updates.keys() & pager.shapes}))

    return LoraLibrary(pager, read, settings, restarted=restarted)


def _on_disk(updates: Updates) -> Updates:
    """Converting made copies in memory. An adapter that is not in use should take room only on disk."""
    halves = {f"{path}.{half}": getattr(update, half) for path, update in updates.items() for half in "ab"}
    with tempfile.TemporaryDirectory(prefix="baton-lora-") as scratch:
        save_file({key: tensor.contiguous().clone() for key, tensor in halves.items()}, file := Path(scratch, "own"))
        mapped, _ = map_copy(file)
    return {path: Update(mapped[f"{path}.a"], mapped[f"{path}.b"], each.scale) for path, each in updates.items()}
