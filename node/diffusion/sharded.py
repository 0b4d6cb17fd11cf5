"""Splits each denoiser call among workers. Samplers, generators and checkpoints stay on the lead worker.

The rows of a call are divided among `cfg_parallel` groups, so a guided image's two rows run at once. The `cp` workers
of a group each take some of a row's tokens, through diffusers' context parallelism.
"""

import copy
import math
import sys
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
import torch.distributed as dist
from diffusers.hooks.context_parallel import ContextParallelSplitHook
from msgspec import structs
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from adapter.roles import Role
from node.diffusion.families import family_of
from node.diffusion.families.family import Family
from node.diffusion.lora.library import pager_of
from node.diffusion.runner import ImageRunner
from node.diffusion.stage_output import Tensors
from node.diffusion.staged import StagedPipeline
from node.linear.lora.paging import follow_paging
from node.parallel.calls import Call, Done, Predict, Spec
from node.parallel.group import join_group
from node.parallel.lead import Lead
from node.process.messages import Boot
from node.settings import Sharding, StartupError, WorkerSpec
from node.weights.pipeline_folder import PipelineFolder


class _DenoiserShard:
    """One worker's part in a call."""

    def __init__(self, family: Family, sharding: Sharding) -> None:
        self.family, self._sharding = family, sharding
        self._unsplit = family  # without context parallelism, for rows whose tokens can't be split
        if sharding.cp > 1:
            self._unsplit = copy.copy(family)
            weights = {id(each): each for each in (*family.denoiser.parameters(), *family.denoiser.buffers())}
            self._unsplit.denoiser = copy.deepcopy(family.denoiser, weights)
            _keep_splits_eager(family)
            _split_tokens(family, sharding)

    def predict(self, latents: Tensor, timesteps: Tensor, conditions: list[Tensors]) -> tuple[Tensor, str | None]:
        """The predictions, which are complete only on the lead, and the model's error if it refused the input."""
        family, groups, cp = self.family, self._sharding.cfg_parallel, self._sharding.cp
        group, cp_rank = divmod(dist.get_rank(), cp)
        predictions = latents.new_zeros(len(latents), family.channels, *latents.shape[2:])
        shares, refusal = torch.arange(len(latents)).tensor_split(groups), None
        try:
            # Batch only prompts of one length: diffusers misplaces an attention mask that is split unevenly.
            for _, alike in groupby(shares[group].tolist(), lambda row: cp > 1 and _text_tokens(conditions[row])):
                rows = list(alike)
                model = family if self._splits(latents, conditions[rows[0]]) else self._unsplit
                predictions[rows] = model.predict(latents[rows], timesteps[rows], [conditions[row] for row in rows])
        except ValueError as error:  # a shape check, which every worker of the group fails at the same point
            refusal = str(error)
        for other, group_rows in enumerate(predictions.tensor_split(groups)):
            if other and len(group_rows) and not cp_rank:
                if group == 0:
                    dist.recv(group_rows, other * cp)
                elif group == other:
                    dist.send(group_rows, 0)
        return predictions, refusal

    def _splits(self, latents: Tensor, condition: Tensors) -> bool:
        cp, family = self._sharding.cp, self.family
        tokens = math.prod(side * family.vae_scale // family.token_side for side in latents.shape[2:])
        # NCCL can gather shards of different sizes, but gloo can't.
        return min(tokens, _text_tokens(condition)) >= cp and (latents.is_cuda or tokens % cp == 0)


def lead_image(boot: Boot) -> tuple[ImageRunner, Lead]:
    runner, shard = _load(boot, boot.spec)
    lead = Lead(boot)

    def predict(latents: Tensor, timesteps: Tensor, conditions: list[Tensors]) -> Tensor:
        specs = [{name: _spec(tensor) for name, tensor in condition.items()} for condition in conditions]
        tensors = [latents, timesteps, *(tensor for condition in conditions for tensor in condition.values())]
        with lead.calling(Predict(_spec(latents), _spec(timesteps), specs, runner.packing.active.slot)):
            dist.broadcast(torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors]), 0)
            predictions, refusal = shard.predict(latents, timesteps, conditions)
        if refusal:
            raise ValueError(f"worker 0: {refusal}")
        return predictions

    shard.family.shared_predict = predict
    return runner, lead


def follow_image(boot: Boot) -> Callable[[Call], Done]:
    runner, shard = _load(boot, structs.replace(boot.spec, role=Role.DENOISE))
    if boot.settings.model.lora:
        follow_paging(lambda: pager_of(runner.packing))

    @torch.inference_mode()
    def handle(call: Call) -> Done:
        assert isinstance(call, Predict)
        runner.packing.active.slot = call.lora
        specs = [call.latents, call.timesteps, *(spec for row in call.conditions for spec in row.values())]
        sizes = [math.prod(spec.shape) * getattr(torch, spec.dtype).itemsize for spec in specs]
        dist.broadcast(data := torch.empty(sum(sizes), dtype=torch.uint8, device=boot.spec.device), 0)
        tensors = (
            piece.clone().view(getattr(torch, spec.dtype)).view(spec.shape)  # a copy is aligned for its type
            for piece, spec in zip(data.split(sizes), specs, strict=True)
        )
        latents, timesteps = next(tensors), next(tensors)
        _, refusal = shard.predict(
            latents, timesteps, [{name: next(tensors) for name in row} for row in call.conditions]
        )
        return Done(refusal)

    return handle


def _load(boot: Boot, spec: WorkerSpec) -> tuple[ImageRunner, _DenoiserShard]:
    folder, sharding = PipelineFolder(Path(boot.folder)), boot.settings.sharding
    folder.check(boot.settings.model.trust_remote_code)
    family = family_of(folder.class_name)  # the engine shards no pipeline that lacks one
    if sharding.cp > 1:
        if not getattr(getattr(diffusers, folder.components[family.denoiser_name][1]), "_cp_plan", None):
            raise StartupError(f"diffusers has no context parallelism for {family.name}. Use --cfg-parallel 2 instead.")
        if (heads := folder.config(family.denoiser_name)["num_attention_heads"]) % sharding.cp:
            fitting = ", ".join(str(ways) for ways in range(1, heads + 1) if heads % ways == 0)
            raise StartupError(
                f"--cp {sharding.cp} doesn't divide the model's {heads} heads. These would: --cp {fitting}."
            )
    join_group(boot)
    runner = ImageRunner(folder.path, boot.settings.model, spec)
    assert isinstance(runner.pipeline, StagedPipeline)
    shard = _DenoiserShard(runner.pipeline.family, sharding)
    runner.compile()  # after the shard has added its hooks to the denoiser
    return runner, shard


def _split_tokens(family: Family, sharding: Sharding) -> None:
    sizes, names = (sharding.cfg_parallel, 1, sharding.cp), ("cfg", "ring", "ulysses")
    mesh = init_device_mesh(family.device.type, sizes, mesh_dim_names=names)
    config = diffusers.ContextParallelConfig(ulysses_degree=sharding.cp, ulysses_anything=True, mesh=mesh)
    # diffusers divides by the number of GPUs, for a device index that it then has no use for.
    with mock.patch.object(torch.accelerator, "device_count", return_value=max(1, torch.accelerator.device_count())):
        family.denoiser.enable_parallelism(config=config)


def _keep_splits_eager(family: Family) -> None:
    """torch.compile then fuses what lies between the exchanges, in code that doesn't depend on how tokens divide."""
    definition: Any = sys.modules[type(family.denoiser).__module__]
    # Attention asks the other workers for their sizes, which can't be traced.
    definition.dispatch_attention_fn = torch.compiler.disable(definition.dispatch_attention_fn)
    # This hook would be compiled again for each remainder that a split leaves.
    hook: Any = ContextParallelSplitHook
    hook.pre_forward = torch.compiler.disable(hook.pre_forward)


def _text_tokens(condition: Tensors) -> int:
    return min(tensor.shape[1] for tensor in condition.values() if tensor.dim() == 3)


def _spec(tensor: Tensor) -> Spec:
    return Spec(str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
