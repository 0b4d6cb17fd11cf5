"""Runs a model from its config alone, to learn what each layer keeps and how it is split, or why it can't be served.

The model is built without its weights, and Baton's layers are replaced by cheap functions of one token. If a token's
result still depends on its neighbours, the model mixes tokens in a way that Baton has not caught.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from node.cache.layout import Held, KvShape, Need
from node.linear.packer import Packer
from node.settings import StartupError
from node.text.layers.experts import check_experts
from node.text.layers.part import WHOLE, Part
from node.text.layers.shares import Channels
from node.text.models.transformers.definition import Definition, Unsupported
from node.text.models.transformers.hooks import install_hooks
from node.text.models.transformers.pipeline_plan import plan_stages
from node.text.models.transformers.split_pass import Cut, SplitPass
from node.text.models.transformers.splits import Splits, planned_styles
from node.text.models.transformers.stages import Stage, StagePlan
from node.text.models.transformers.stand_ins import TOKENS, DryKernels, DryPass, LonePart, fill
from node.text.models.transformers.survey import POSITIONS, TOKEN_IDS, Survey
from node.text.models.transformers.swap import Swap
from node.text.models.transformers.tensor_plan import TensorPlan


@dataclass
class Plan:
    """For one worker."""

    needs: list[Need]  # of the unsharded model
    calls: list[int]  # the index in `needs` of each call of which the worker computes any part, in order
    mask: Tensor | None  # a model that is given a mask of four dimensions spends no time on building its own
    held: dict[int, Held] | None = None  # of each need; None is all
    cuts: list[Cut | None] = field(default_factory=list)  # as `SplitPass` takes them, if any is a cut
    splits: Splits = field(default_factory=Splits)
    stage: StagePlan | None = None


def dry_run(definition: Definition, part: Part, *, traces: bool = True) -> Plan:
    """Raises StartupError. Without `traces`, --tp splits only what transformers' plan does."""
    try:
        return _dry_run(definition, LonePart(part.sharding, part.worker), traces)
    except Unsupported as why:
        raise definition.refusal(why) from None
    except StartupError:
        raise
    except Exception as error:  # a family's own code may raise anything
        split = f" under {part.sharding}" if part.sharding.workers > 1 else ""
        raise definition.refusal(f"its layers fail on Baton's{split}, with {error!r}") from error


@torch.no_grad()
def _dry_run(definition: Definition, part: Part, traces: bool) -> Plan:
    sharding, trunk, kernels = part.sharding, _empty_trunk(definition), DryKernels()
    styles = planned_styles(trunk) if sharding.tp > 1 else {}
    experts = _swap(trunk, Swap(Packer(kernels), WHOLE))
    survey = Survey(trunk, kernels, styles)
    if sharding.workers == 1:
        return Plan(survey.whole.needs, survey.whole.calls, survey.whole.mask)
    if sharding.ep > max(experts, 1):
        fitting = ", ".join(str(ways) for ways in range(1, max(experts, 1) + 1) if sharding.tp % ways == 0)
        raise Unsupported(f"--ep {sharding.ep} is more than its {experts} experts; --ep {fitting} would work")
    check_experts(experts, sharding)
    stage = plan_stages(survey, sharding.pp)[part.stage] if sharding.pp > 1 else None
    try:
        return _worker_plan(definition, survey, part, stage, narrows=True, traces=traces)
    except Exception:  # a family's own code may not run on fewer heads, whatever its plan says
        if not traces:
            raise
    return _worker_plan(definition, survey, part, stage, narrows=False, traces=True)


def _worker_plan(definition: Definition, survey: Survey, part: Part, stage: StagePlan | None, **ways: bool) -> Plan:
    """Tries the plan on an empty model."""
    whole, trunk = survey.whole, _empty_trunk(definition)
    runner = Stage(stage) if stage else None
    if runner:
        runner.install(trunk)
    paths = dict(trunk.named_modules())
    tensors = TensorPlan(survey, part, paths, **ways)
    calls = [call for call in range(len(whole.calls)) if survey.mixers[call] in paths]
    cuts = [tensors.cuts.get(call) for call in calls]
    _swap(trunk, Swap(Packer(DryKernels()), part, tensors.splits))
    own, received = DryPass(checks_masks=False), torch.ones(TOKENS, stage.received_width) if stage else None
    with runner.running(None if part.first else received) if runner else nullcontext():
        SplitPass(own, [cut and replace(cut) for cut in cuts], part).run(trunk, TOKEN_IDS, POSITIONS, whole.mask)

    computed = [(call, cut) for call, cut in zip(calls, cuts, strict=True) if not (cut and cut.is_empty)]
    held: dict[int, Held] = {}
    for (call, cut), index in zip(computed, own.calls, strict=True):
        share = _held(whole.needs[whole.calls[call]], own.needs[index], cut, part)
        if held.setdefault(whole.calls[call], share) != share:
            raise Unsupported(f"--tp {part.sharding.tp} splits layers that share KV in unlike ways")
    indices = [whole.calls[call] for call, _ in computed]
    return Plan(whole.needs, indices, whole.mask, held, cuts if any(cuts) else [], tensors.splits, stage)


def _held(whole: Need, own: Need, cut: Cut | None, part: Part) -> Held:
    if isinstance(whole, KvShape):
        assert isinstance(own, KvShape)
        if cut and not isinstance(cut.own, Channels):
            return [cut.own.keys]
        heads = range(whole.kv_heads) if own.kv_heads == whole.kv_heads else part.kv_heads(whole.kv_heads)
        if (len(heads), whole.head_dim) != (own.kv_heads, own.head_dim):
            raise Unsupported(f"its plan for --tp gives a worker {own.kv_heads} of {whole.kv_heads} KV heads")
        return [heads]
    if cut is None:
        return [range(whole.heads * whole.columns)]
    if isinstance(cut.own, Channels):
        return cut.own.ranges
    return [range(cut.own.own.start * whole.columns, cut.own.own.stop * whole.columns)]


def _empty_trunk(definition: Definition) -> Any:
    trunk = definition.build_empty().base_model.get_decoder()
    if not trunk._can_set_attn_implementation():
        raise Unsupported("its attention is its own, and does not go through transformers' AttentionInterface")
    fill(trunk, lambda tensor: tensor.dim() < 2)  # the swap tries out norms, and only slices matrices
    return trunk


def _swap(trunk: Any, swap: Swap) -> int:
    """Gives the number of experts."""
    swap.apply(trunk, None)
    fill(trunk, lambda tensor: tensor.is_meta)
    install_hooks(trunk)
    return swap.experts
