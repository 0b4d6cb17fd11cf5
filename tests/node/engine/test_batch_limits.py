"""The limits that a launcher gives a rank's workers, once it knows their devices."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from adapter.roles import Role
from node.engine.launchers.launcher import Listener, WorkerSite, assign
from node.process.messages import Boot
from node.settings import ModelSettings, RankSettings, Sharding, WorkerSpec

GIB = 2**30


def limits(folder, memories, *, weights=15, device="cuda:0", **flags):
    """Sizes are in GiB. As under Ray, the engine's own spec does not know the memory."""
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(weights * GIB)  # a sparse file
    boot = Boot("rank", "model", str(folder), WorkerSpec(role=Role.MIXED), RankSettings(**flags), "", [])
    place = {"folder": "", "host": "", "advertise_host": None, "group_host": "", "handoff": Listener()}
    sites = [WorkerSite(spec=WorkerSpec(role=Role.MIXED, device=device, memory=gib * GIB), **place) for gib in memories]
    agreed, *others = (own.settings.model for own in assign(boot, sites))
    assert all(other == agreed for other in others)
    return agreed.max_batch, agreed.max_batch_tokens


@pytest.mark.parametrize(
    ("memories", "weights", "expected"),
    [
        pytest.param([71], 15, (1024, 8192), id="8B on an H100"),
        pytest.param([35], 15, (512, 4096), id="8B on half of one"),
        pytest.param([20], 15, (256, 2048), id="8B on an L4"),
        pytest.param([71], 69, (64, 512), id="a model that barely fits"),
        pytest.param([71] * 4, 132, (1024, 8192), id="70B on four H100s"),
        pytest.param([71, 20], 15, (512, 4096), id="unlike workers"),
    ],
)
def test_a_gpus_limits_suit_the_memory_that_the_weights_leave(tmp_path, memories, weights, expected):
    assert limits(tmp_path, memories, weights=weights) == expected


def test_replicas_and_stripes_each_hold_all_but_the_experts(tmp_path):
    def under(**sharding):
        return limits(tmp_path, [71] * 4, weights=65, sharding=Sharding(**sharding))

    assert (under(tp=4), under(cp=4)) == ((1024, 8192), (256, 2048))
    tensors = {"mlp.experts.0.weight": np.zeros(38, np.int32), "mlp.shared_experts.weight": np.zeros(4, np.float16)}
    save_file(tensors, tmp_path / "names.safetensors")  # the sparse file has no header, and gives only the size
    assert [under(dp_attention=4, moe_dp=copies)[0] for copies in (1, 2, 4)] == [1024, 1024, 256]


def test_quantizing_leaves_room_for_larger_limits_unless_the_checkpoint_is_quantized_already(tmp_path):
    for config, expected in [("{}", (1024, 8192)), ('{"quantization_config": {"bits": 4}}', (64, 512))]:
        (tmp_path / "config.json").write_text(config)
        assert limits(tmp_path, [71], weights=69, model=ModelSettings(quantization="int4")) == expected


def test_a_cpu_and_an_image_model_keep_small_limits(tmp_path):
    assert limits(tmp_path, [500], device="cpu") == (64, 512)
    (tmp_path / "model_index.json").write_text("{}")
    assert limits(tmp_path, [71]) == (64, 512)


def test_a_flag_sets_its_own_limit_and_leaves_the_other(tmp_path):
    assert limits(tmp_path, [71], max_batch=64) == (64, 8192)
    assert limits(tmp_path, [71], max_batch_tokens=512) == (1024, 512)
    assert limits(tmp_path, [71], device="cpu", max_batch=3, max_batch_tokens=7) == (3, 7)
