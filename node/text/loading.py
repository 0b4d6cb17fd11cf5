"""Loads a text rank's model and proposer, and gives the memory that they leave to the cache."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from node.cache.layout import Cache
from node.process.machine import return_freed_memory
from node.settings import ModelSettings, StartupError, WorkerSpec
from node.text.cache_size import Budget
from node.text.graphs import with_graphs
from node.text.models.model import Model, load_model
from node.text.speculation.choice import choose_proposer, without_head
from node.text.speculation.model_proposer import ModelProposer
from node.text.speculation.proposer import Proposer


class LoadedModel(NamedTuple):
    model: Model
    cache: Cache
    proposer: Proposer | None


def load_whole(
    folder: Path, draft: Path | None, settings: ModelSettings, spec: WorkerSpec, allocate: Callable[[int], Tensor]
) -> LoadedModel:
    """For a rank of one worker. `sharded.lead_text` does the same for one of several."""
    model = load_model(folder, settings, spec.device)
    proposer, pages = plan_memory(folder, draft, settings, model, spec.memory)
    cache = Cache(model.cache_layout, pages, spec.device, allocate)
    model = with_graphs(model, cache, settings)
    if isinstance(proposer, ModelProposer):
        proposer.start(model, pages)
    return LoadedModel(model, cache, proposer)


def plan_memory(
    folder: Path, draft: Path | None, settings: ModelSettings, model: Model, memory: int
) -> tuple[Proposer | None, int]:
    """The rank's proposer, and the pages that fit beside it. A head that no flag asked for gives way to the cache."""
    proposer = choose_proposer(folder, draft, settings, model)
    weight_bytes = proposer.weight_bytes if isinstance(proposer, ModelProposer) else 0
    budget = Budget(model, settings, memory, weight_bytes)
    if not isinstance(proposer, ModelProposer):
        return proposer, budget.pages()
    if draft or settings.speculate == "mtp":
        return proposer, budget.pages(proposer)
    try:
        if 2 * (pages := budget.pages(proposer)) >= budget.pages():
            return proposer, pages
        proposer = without_head("it would take most of the cache's memory")
    except StartupError as error:
        proposer = without_head(error)
    gc.collect()  # the head's modules refer to each other
    return_freed_memory()
    torch.cuda.empty_cache()
    return proposer, budget.pages()
