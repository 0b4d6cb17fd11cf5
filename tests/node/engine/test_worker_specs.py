from pathlib import Path
from types import SimpleNamespace

import pytest

from baton.options import lists
from node.engine.worker_specs import plan_workers
from node.process.machine import Machine
from node.settings import ModelSettings, NodeSettings, RankSettings, StartupError

GIB = 2**30
CORES = [(core, core + 4) for core in range(4)]
TEXT = SimpleNamespace(folder=Path("small"), is_diffusion=False, is_encoder=False, has_tower=False, weight_bytes=GIB)
LARGE = SimpleNamespace(
    folder=Path("large"), is_diffusion=False, is_encoder=False, has_tower=False, weight_bytes=6 * GIB
)
STAGED = SimpleNamespace(
    is_diffusion=True,
    is_encoder=False,
    has_tower=False,
    pipeline=SimpleNamespace(class_name="FluxPipeline", own_code=list),
)
WHOLE = SimpleNamespace(
    is_diffusion=True,
    is_encoder=False,
    has_tower=False,
    pipeline=SimpleNamespace(class_name="SanaPipeline", own_code=list),
)


def plan(checkpoint, ranks=None, *, devices=(), gpus=0, quota=4, **model):
    shares = {"cpu_memory_utilization": 0.5, "gpu_memory_utilization": 0.75}
    rank = RankSettings(model=ModelSettings(**model))
    settings = NodeSettings(source="model", roles=lists.roles(ranks), devices=devices, rank=rank, **shares)
    return plan_workers(settings, checkpoint, Machine(CORES, quota, 16 * GIB, [80 * GIB] * gpus))


@pytest.mark.parametrize(
    ("checkpoint", "gpus", "roles"),
    [
        (TEXT, 0, "prefill,decode"),
        (LARGE, 0, "mixed"),
        (TEXT, 1, "mixed"),
        (TEXT, 8, "prefill=2,decode=6"),
        (STAGED, 0, "encode,denoise,vae"),
        (STAGED, 2, "encode,denoise=2,vae"),
        (WHOLE, 2, "mixed=2"),
    ],
)
def test_the_default_roles_suit_the_model_and_the_hardware(checkpoint, gpus, roles):
    assert tuple(spec.role for spec in plan(checkpoint, gpus=gpus)) == lists.roles(roles)


@pytest.mark.parametrize("flag", ["control_ports", "handoff_ports"])
def test_a_pipeline_that_once_ran_whole_is_split_only_if_its_fixed_ports_allow(flag):
    z_image = SimpleNamespace(**vars(WHOLE) | {"pipeline": SimpleNamespace(class_name="ZImagePipeline", own_code=list)})
    for count, roles in ((0, "encode,denoise,vae"), (1, "mixed"), (3, "encode,denoise,vae")):
        settings = NodeSettings(source="model", **{flag: tuple(range(8200, 8200 + count))})
        specs = plan_workers(settings, z_image, Machine(CORES, 4, 16 * GIB, []))
        assert tuple(spec.role for spec in specs) == lists.roles(roles)


def test_ranks_on_a_cpu_split_its_cores_and_memory():
    specs = [(spec.cores, spec.threads, spec.memory) for spec in plan(TEXT, "prefill,decode")]
    assert specs == [((0, 4, 1, 5), 2, 4 * GIB), ((2, 6, 3, 7), 2, 4 * GIB)]


@pytest.mark.parametrize(("ranks", "quota"), [(2, 2), (6, 4)])
def test_ranks_are_not_pinned_under_a_quota_or_when_they_outnumber_the_cores(ranks, quota):
    assert [(spec.cores, spec.threads) for spec in plan(TEXT, f"mixed={ranks}", quota=quota)] == [((), 1)] * ranks


def test_encode_and_vae_take_no_cores_from_denoise():
    assert [spec.threads for spec in plan(STAGED) if spec.role == "denoise"] == [4]


def test_each_denoise_rank_has_its_own_gpu_and_ranks_that_share_one_split_its_memory():
    specs = plan(STAGED, "encode,denoise=2", gpus=2)
    assert [(spec.device, spec.memory // GIB) for spec in specs] == [("cuda:0", 30), ("cuda:0", 30), ("cuda:1", 60)]


def test_a_device_for_each_rank_is_taken_in_order():
    devices = ("cpu", "cuda:1", "cuda:0")
    assert tuple(spec.device for spec in plan(STAGED, "encode,denoise,vae", devices=devices, gpus=2)) == devices


@pytest.mark.parametrize(
    ("device", "gpus", "cause"),
    [("gpu", 1, "not 'gpu'"), ("cuda", 0, "sees 0 GPUs"), ("cuda:2", 2, "cuda:2, but torch sees 2 GPUs")],
)
def test_a_device_that_is_not_there_is_refused(device, gpus, cause):
    with pytest.raises(StartupError, match=cause):
        plan(TEXT, devices=(device,), gpus=gpus)


def test_weights_that_quantizing_makes_small_are_split_unless_the_kernels_would_widen_them_again(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    medium = SimpleNamespace(
        is_diffusion=False, is_encoder=False, has_tower=False, weight_bytes=4 * GIB, folder=tmp_path
    )
    options = {}, {"quantization": "int8"}, {"quantization": "int8", "kernels": "torch"}
    assert [len(plan(medium, **each)) for each in options] == [1, 2, 1]


def test_an_image_model_has_no_cache_to_quantize():
    with pytest.raises(StartupError, match="keeps no KV cache"):
        plan(STAGED, kv_cache_dtype="fp8")


def test_a_role_of_the_other_kind_of_model_is_refused():
    with pytest.raises(StartupError, match="an image model, whose roles are encode, denoise, vae, mixed; not decode"):
        plan(STAGED, "decode")


def test_an_encoder_gets_one_mixed_rank_on_each_device_whatever_its_roles_are_called():
    encoder = SimpleNamespace(is_diffusion=False, is_encoder=True, has_tower=False)
    plans = plan(encoder), plan(encoder, gpus=3), plan(encoder, "prefill,decode")
    assert [[spec.role for spec in specs] for specs in plans] == [["mixed"], ["mixed"] * 3, ["mixed"] * 2]


def test_an_encode_rank_needs_a_tower_and_gets_cores_of_its_own():
    vision = SimpleNamespace(**vars(TEXT) | {"has_tower": True})
    encode, mixed = plan(vision, "encode,mixed")
    assert encode.cores and not set(encode.cores) & set(mixed.cores)
    for checkpoint, model in ((TEXT, {}), (vision, {"pictures": False})):
        with pytest.raises(StartupError, match="prefill, decode, mixed; not encode"):
            plan(checkpoint, "encode,mixed", **model)
