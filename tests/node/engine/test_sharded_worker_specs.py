"""Which devices a sharded rank's workers get, and which flags are refused before any of them starts."""

import json

import pytest

from adapter.roles import Role
from baton.options.sharding import ShardingOptions
from node.engine.worker_specs import plan_ray_workers, plan_workers
from node.process.machine import Machine
from node.settings import NodeSettings, RankSettings, StartupError
from node.weights.checkpoint import Checkpoint


def plan(folder, gpus, pipeline=None, devices=(), ray=False, **flags):
    if pipeline:
        (folder / "model_index.json").write_text(json.dumps({"_class_name": pipeline}))
    settings = NodeSettings(
        source="m", rank=RankSettings(sharding=ShardingOptions(**flags).sharding()), devices=devices
    )
    if ray:
        specs = plan_ray_workers(settings, Checkpoint(folder), gpus=bool(gpus))
    else:
        specs = plan_workers(settings, Checkpoint(folder), Machine([(0,), (1,)], 2, 2**30, [2**30] * gpus))
    return [(spec.role, [each.device.removeprefix("cuda:") for each in (spec, *spec.followers)]) for spec in specs]


def test_ranks_take_neighbouring_gpus(tmp_path):
    assert plan(tmp_path, 8, tp=2, pp=2) == [(Role.PREFILL, list("0123")), (Role.DECODE, list("4567"))]


def test_of_an_image_models_ranks_only_the_denoiser_is_sharded(tmp_path):
    expected = [(Role.ENCODE, ["0"]), (Role.DENOISE, ["0", "1"]), (Role.VAE, ["1"])]
    assert plan(tmp_path, 2, "FluxPipeline", cp=2) == expected


def test_ray_is_asked_for_one_rank_with_a_gpu_for_each_worker_if_it_has_any(tmp_path):
    assert plan(tmp_path, 1, ray=True, ep=2) == [(Role.MIXED, ["0", "0"])]
    assert plan(tmp_path, 0, ray=True, ep=2) == [(Role.MIXED, ["cpu", "cpu"])]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 4}, "each needs a GPU of its own"),
        ({"tp": 2, "devices": ("cuda:0", "cpu")}, "each needs a GPU of its own"),
        ({"tp": 4, "ep": 3}, "These would: --ep 1, 2, 4"),
        ({"tp": 100, "pp": 100}, "at most 256"),
        ({"cfg_parallel": 2}, "--dp-attention and --cp; not by --cfg-parallel 2"),
        ({"dp_attention": 2, "cp": 2}, "gives a rank 4 workers"),
        ({"dp_attention": 3, "cp": 2, "moe_dp": 4}, "These would: --moe-dp 1, 2, 3, 6"),
        ({"dp_attention": 2, "pipeline": "FluxPipeline"}, "not by --dp-attention 2"),
        ({"tp": 2, "pipeline": "FluxPipeline"}, "sharded by --cfg-parallel and --cp; not by --tp 2"),
        ({"cfg_parallel": 2, "pipeline": "PixArtAlphaPipeline"}, "Leave out --cfg-parallel 2"),
        ({"ray": True, "devices": ("cuda:1",)}, "Ray picks the GPUs"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(tmp_path, options, message):
    with pytest.raises(StartupError, match=message):
        plan(tmp_path, 2, **options)
