"""Four real processes, split in every way, compute what the whole decoder does."""

import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist

from node.cache.layout import Cache
from node.kernels.batch import Batch
from node.settings import ModelSettings, Sharding, StartupError
from node.text.layers.part import Part
from node.text.models.decoder import Decoder
from node.text.models.decoder_config import check_sharding, parse_config
from node.text.models.model import load_model
from node.weights.config_files import read_json
from tests.processes import PATIENCE

WORKERS = 4
CASES = {
    "biases": ("llama2", Sharding(tp=2, pp=2)),
    "shared KV heads and tied embeddings": ("llama", Sharding(tp=4)),
    "uneven pipeline stages and a window in some layers": ("qwen2", Sharding(pp=4)),
    "whole experts": ("qwen3_moe", Sharding(tp=2, ep=2, pp=2)),
    "halved experts": ("qwen3_moe", Sharding(tp=4, ep=2)),
    "stacked experts": ("stacked", Sharding(tp=4, ep=2)),
}
SETTINGS = ModelSettings(dtype="float32")


def run(model):
    """A step long enough to be cut into micro-batches, one that wants no token, and one that decodes."""
    cache, table = Cache(model.cache_layout, 32), list(range(24))
    prompt = [index * 7 % 259 for index in range(300)]
    steps = [
        ([(prompt[:290], 0, table), ([258, 0, 3], 0, [30])], [292, 289, 0, 200]),
        ([(prompt[290:], 290, table)], []),
        ([([5], 300, table), ([6], 3, [30])], [0, 1]),
    ]
    hidden = torch.cat([model.forward(Batch(rows), cache, wanted) for rows, wanted in steps])
    return model.logits(hidden) if model.has_head else None


def work(worker, root):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{root}/rendezvous", rank=worker, world_size=WORKERS)
    for name, (family, sharding) in CASES.items():
        model = load_model(root / family, SETTINGS, "cpu", Part.joined(sharding, worker))
        torch.save((run(model), model.weight_bytes), root / f"{name}-{worker}")
    dist.barrier()


def stack_experts(folder):
    """As transformers holds them in memory, and some checkpoints on disk."""
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    tensors = {
        name: tensor.clone() for name, tensor in AutoModelForCausalLM.from_pretrained(folder).state_dict().items()
    }
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    from tests.node.text.checkpoints import make_checkpoint  # here, so that the workers don't import transformers

    root = tmp_path_factory.mktemp("sharded")
    sizes = {"hidden_size": 128, "intermediate_size": 250, "num_attention_heads": 8, "num_key_value_heads": 2}
    for family in {family for family, _ in CASES.values()}:
        make_checkpoint(root / family, family.replace("stacked", "qwen3_moe"), num_hidden_layers=5, **sizes)
    stack_experts(root / "stacked")
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        for result in [pool.apply_async(work, (worker, root)) for worker in range(WORKERS)]:
            result.get(PATIENCE)
    return root


@pytest.mark.parametrize("name", CASES)
def test_the_lead_gets_the_whole_decoders_logits_and_no_worker_holds_half_of_it(root, name):
    whole = Decoder(root / CASES[name][0], SETTINGS)
    logits, sizes = zip(*(torch.load(root / f"{name}-{worker}") for worker in range(WORKERS)), strict=True)
    torch.testing.assert_close(logits[0], run(whole), atol=1e-4, rtol=1e-4)
    assert max(sizes) < whole.weight_bytes / 2


@pytest.mark.parametrize(
    ("family", "sharding", "advice"),
    [
        ("llama", Sharding(tp=3), "These would: --tp 1, 2, 4, 8, with any --pp up to 5"),
        ("llama", Sharding(pp=6), "Use --pp 1 to 5"),
        ("llama", Sharding(tp=2, ep=2), "this has none"),
        ("qwen3_moe", Sharding(tp=4, ep=4), r"These would: --ep 1, 2\."),
        ("qwen3_moe", Sharding(tp=6, ep=2), "These would: --tp 2, 4, 8,"),
    ],
)
def test_a_layout_that_does_not_divide_the_model_is_refused_with_those_that_would(root, family, sharding, advice):
    with pytest.raises(StartupError, match=advice):
        check_sharding(parse_config(read_json(root / family / "config.json")), sharding)
