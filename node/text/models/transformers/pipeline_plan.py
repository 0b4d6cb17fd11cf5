"""Chooses where --pp cuts a model, and checks on a dry run that the stages together compute what the whole does."""

from contextlib import suppress

import torch
from torch import nn

from node.text.models.transformers.definition import MODEL_ERRORS, Unsupported
from node.text.models.transformers.stages import Form, Stage, StagePlan
from node.text.models.transformers.stand_ins import DryPass
from node.text.models.transformers.survey import POSITIONS, TOKEN_IDS, Survey
from node.text.models.transformers.swap import vocabulary_tables

_INSTEAD = "so --pp can't split it; any --tp would"


def plan_stages(survey: Survey, count: int) -> list[StagePlan]:
    lists = ((path, each) for path, each in survey.trunk.named_modules() if isinstance(each, nn.ModuleList))
    holding = (pair for pair in lists if all(mixer.startswith(f"{pair[0]}.") for mixer in survey.mixers.values()))
    stack, modules = next(holding, ("", nn.ModuleList()))
    layers = [f"{stack}.{number}" for number in range(len(modules))]
    if not layers or [path for path in survey.finished if path in layers] != layers:
        raise Unsupported(f"it does not run one list of layers once, {_INSTEAD}")

    # A layer that reads an earlier one's keys and values stays on that one's stage.
    needs = [{survey.whole.calls[call] for call in survey.calls_within[layer]} for layer in layers]
    starts = [start for start in range(len(layers)) if not set().union(*needs[:start]) & set().union(*needs[start:])]
    if count > len(starts):
        whole = f"{len(layers)} layers" if len(starts) == len(layers) else f"{len(starts)} runs of layers that share KV"
        raise Unsupported(f"--pp {count} is more than its {whole}; --pp 1 to {len(starts)} would work")

    forms = [Form(survey.outputs[layer]) for layer in layers]
    tables = {path: Form(survey.outputs[path]) for path in vocabulary_tables(survey.trunk) if path in survey.outputs}
    for carries_tables in (False, True):
        plans = [StagePlan(stack, run, forms, tables, carries_tables) for run in _runs(len(layers), starts, count)]
        with suppress(*MODEL_ERRORS):
            if _computes_the_same(survey, plans):
                return plans
    raise Unsupported(f"its layers pass more to each other than their outputs, {_INSTEAD}")


def _runs(layers: int, starts: list[int], count: int) -> list[range]:
    """Each stage's layers, as evenly as may be if a stage can begin only at one of `starts`."""
    runs, end = list[range](), layers
    for stage in reversed(range(count)):
        ideal = end * stage / (stage + 1)
        start = min((abs(start - ideal), start) for start in starts[stage:] if start < end)[1]
        runs.insert(0, range(start, end))
        end = start
    return runs


def _computes_the_same(survey: Survey, plans: list[StagePlan]) -> bool:
    received = None
    for stage in map(Stage, plans):
        with stage.install(survey.trunk), stage.running(received) as sent:
            result = DryPass(checks_masks=False).run(survey.trunk, TOKEN_IDS, POSITIONS, survey.whole.mask)[0][0]
        received = torch.cat(sent, dim=1) if sent else None
    return survey.gives_the_same(result)
