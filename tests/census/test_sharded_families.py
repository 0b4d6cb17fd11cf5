"""Real processes, each with its share of transformers' model, compute what transformers does."""

import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist

from node.settings import ModelSettings, Sharding, StartupError
from node.text.layers.part import Part
from node.text.models.model import check_config, load_model
from tests.census.test_families import all_logits
from tests.census.verdict import DEPLOYED, LONG, SETTINGS, save_small
from tests.node.text.driver import own_logits
from tests.processes import PATIENCE

WORKERS = 4  # the small models have four heads, and two KV heads
# Fused projections, no plan, an MLP that looks across its channels, sinks, and a plan in units of heads.
OTHERS = ["phi3", "gpt2", "gemma3n_text", "granite_swa", "minicpm5_moe"]
CASES = [(model_type, 1) for model_type in DEPLOYED + OTHERS] + [("gpt_oss", 2), ("deepseek_v3", 4)]


def work(worker, root):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{root}/rendezvous", rank=worker, world_size=WORKERS)
    results = {}
    for model_type, ep in CASES:
        part = Part.joined(Sharding(tp=WORKERS, ep=ep), worker)
        model = load_model(root / model_type, ModelSettings(**SETTINGS), "cpu", part)
        results[model_type, ep] = all_logits(model, 70).numpy(), model.weight_bytes
    return results


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def models(root):
    return {model_type: save_small(root / model_type, model_type) for model_type in dict(CASES)}


@pytest.fixture(scope="module")
def results(root, models):
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        pending = [pool.apply_async(work, (worker, root)) for worker in range(WORKERS)]
        return [each.get(PATIENCE) for each in pending]


@pytest.mark.parametrize(("model_type", "ep"), CASES)
def test_each_worker_holds_a_part_and_gets_transformers_logits(root, models, results, model_type, ep):
    expected = own_logits(models[model_type], LONG)
    whole = load_model(root / model_type, ModelSettings(**SETTINGS), "cpu").weight_bytes
    for logits, weight_bytes in (result[model_type, ep] for result in results):
        torch.testing.assert_close(torch.from_numpy(logits), expected, atol=1e-3, rtol=0)
        assert weight_bytes < whole


@pytest.mark.parametrize(
    ("model_type", "sharding", "cause"),
    [
        ("gemma2", Sharding(tp=3), "--tp 3 doesn't divide the 4 heads"),
        ("deepseek_v3", Sharding(tp=3), "--tp 3 doesn't divide its 4 heads"),
        ("gemma2", Sharding(tp=2, ep=2), "--ep 2 doesn't divide its 0 experts"),
        ("gpt_oss", Sharding(tp=3, ep=3), "--ep 3 doesn't divide its 8 experts"),
    ],
)
def test_a_layout_that_does_not_divide_the_model_is_refused(root, models, model_type, sharding, cause):
    with pytest.raises(StartupError, match=cause):
        check_config(root / model_type, ModelSettings(), sharding)
