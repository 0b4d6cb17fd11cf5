"""Four real processes, under --dp-attention and --cp and with the other flags, compute what one does."""

from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from node.settings import LoraSettings, ModelSettings, Sharding, StartupError
from node.text import graphs
from node.text.layers.part import WHOLE
from node.text.lora.library import text_library
from node.text.models import decoder
from node.text.models.model import check_config
from node.text.models.transformers import model as transformers_model
from tests.node.kernels.backends import installed_library
from tests.node.text.wide.workers import Texts, join, on_workers, start_worker

WORKERS = 4
DP, CP, BOTH = Sharding(dp_attention=4), Sharding(cp=4), Sharding(dp_attention=2, cp=2)
# Rows of (text, start, end). Shares are uneven, some replicas are idle, and some stripes have no token or no key.
STEPS = [
    [(0, 0, 45), (1, 0, 3)],
    [(0, 45, 83)],
    [(1, 3, 4), (0, 83, 84), (2, 0, 18), (5, 0, 1)],
    [(2, 18, 19)],
    [(0, 84, 85), (1, 4, 5), (2, 19, 20), (5, 1, 2)],
]
SHORT_STEPS = [[(0, 0, 19), (1, 0, 1)], [(1, 1, 2)], [(0, 19, 20), (1, 2, 3), (2, 0, 1)]]  # for Triton's interpreter


class Case(NamedTuple):
    family: str
    sharding: Sharding
    settings: dict = {}  # noqa: RUF012
    graphed: bool = False


THEIRS, LORA = {"model_impl": "transformers"}, {"lora": LoraSettings(slots=1)}
ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "num_experts": 4}
OWN = {name: {"family": name} for name in ("qwen3_moe", "mistral")} | {"one layer": {"family": "qwen3_moe"} | ONE_LAYER}
CASES = {
    "uneven experts": Case("qwen3_moe", DP),
    "two copies of the experts": Case("qwen3_moe", Sharding(dp_attention=4, moe_dp=2)),
    "a copy for each worker": Case("qwen3_moe", Sharding(dp_attention=2, cp=2, moe_dp=4)),
    "halved experts": Case("qwen3_moe", Sharding(dp_attention=2, tp=2)),
    "whole experts within a holder": Case("qwen3_moe", Sharding(cp=2, tp=2, ep=2)),
    "replicas in pipeline stages": Case("qwen3_moe", Sharding(dp_attention=2, pp=2)),
    "stripes in pipeline stages": Case("qwen3_moe", Sharding(cp=2, pp=2)),
    "quantized experts": Case("qwen3_moe", BOTH, {"quantization": "int8"}),
    "dense replicas": Case("mistral", DP),
    "a window shorter than a round of stripes": Case("mistral", CP),
    "larger blocks on the reference kernels": Case("mistral", CP, {"kernels": "torch", "block_size": 32}),
    "adapters": Case("mistral", BOTH, LORA),
    "adapters under transformers": Case("mistral", BOTH, LORA | THEIRS),
    "latent attention": Case("deepseek_v3", BOTH),
    "latent attention with split heads": Case("deepseek_v3", Sharding(cp=2, tp=2, ep=2)),
    "latent attention in pipeline stages": Case("deepseek_v3", Sharding(dp_attention=2, pp=2)),
    "sinks and windows": Case("gpt_oss", CP),
    "sinks on the reference kernels": Case("gpt_oss", BOTH, {"kernels": "torch"}),
    "soft caps": Case("gemma2", CP),
    "shared keys": Case("gemma4_text", BOTH),
    "the delta rule": Case("qwen3_5_moe_text", BOTH),
    "the delta rule with split heads": Case("qwen3_5_moe_text", Sharding(cp=2, tp=2)),
    "mamba-2": Case("nemotron_h", CP),
    "no attention": Case("mamba", BOTH),
    "graphs": Case("one layer", BOTH, {"max_batch": 2, "max_batch_tokens": 20} | LORA, graphed=True),
}
SWEPT = {
    *("graphs", "shared keys", "soft caps", "sinks on the reference kernels", "mamba-2", "no attention"),
    *("latent attention with split heads", "latent attention in pipeline stages", "the delta rule with split heads"),
}


def marks_of(name):
    return [pytest.mark.interpreted] * CASES[name].graphed + [pytest.mark.sweep] * (name in SWEPT)


def page_in(model, adapter):
    """Every worker reads the adapter and keeps its part, as a follower does with what its lead sends."""
    library = text_library(model, "base", LoraSettings(adapters=(("a", str(adapter)),), slots=1, any_base=True))
    library.pager._write(0, library.weights[library.from_flags[0].digest])


def as_on_a_gpu(stack):
    from tests.node.kernels.gpu.devices import triton_kernels
    from tests.node.text.tape import record_on_tape

    for module in (decoder, transformers_model):
        stack.enter_context(mock.patch.object(module, "choose_kernels", lambda _, *rest: triton_kernels(*rest)))
    stack.enter_context(mock.patch.object(graphs, "CudaRecorder", lambda: record_on_tape))
    stack.enter_context(mock.patch.object(graphs, "steps_up_to", lambda largest: [largest]))


def run(root, case, worker=None):
    settings = ModelSettings(dtype="float32", max_model_len=128, **case.settings)
    part = WHOLE if worker is None else join(case.sharding, worker, settings)
    with ExitStack() as stack:
        if case.graphed and worker is not None:
            as_on_a_gpu(stack)
        adapt = (lambda model: page_in(model, root / f"{case.family}-lora")) if settings.lora else lambda model: None
        model, cache = start_worker(root / case.family, settings, part, 2048, adapt=adapt)
    texts, hidden, tokens = Texts(model, [85, 5, 20, 1, 1, 2]), [], 0
    for number, rows in enumerate(SHORT_STEPS if case.graphed else STEPS):
        batch = texts.batch(rows)
        batch.loras = [None if text == 1 else 0 for text, _, _ in rows] if settings.lora else ()
        wanted = [*batch.last_tokens, *range(len(batch))[::-2]] if number != 1 else []
        hidden.append(model.forward(batch, cache, wanted).clone())
        tokens += len(batch)
    routed = part.dispatch.expert_tokens() if part.dispatch and not part.tp_rank else []
    return torch.cat(hidden).numpy(), sum(routed) / tokens, model.weight_bytes, model.graphs


def alone_and_in_company(root, worker):
    """One text's last hidden state: from a single step on one replica, and in chunks beside others on another."""
    settings = ModelSettings(dtype="float32")
    model, cache = start_worker(root / "qwen3_moe", settings, join(BOTH, worker, settings))
    texts = Texts(model, [85, 85, 20])
    alone = model.forward(texts.batch([(0, 0, 85)]), cache, [84])
    for rows in ([(2, 0, 7), (1, 0, 33)], [(1, 33, 84), (2, 7, 20)], [(0, 0, 2), (1, 84, 85)]):
        batch = texts.batch(rows, tokens_of={1: 0})
        in_company = model.forward(batch, cache, [len(batch) - 1])
    return alone.numpy(), in_company.numpy()


def work(worker, root, names):
    return {name: run(root, CASES[name], worker) for name in names} | {None: alone_and_in_company(root, worker)}


@pytest.fixture(scope="module")
def names(request):
    sweeps, interprets = request.config.getoption("--sweep"), not request.config.getoption("--gpu")
    return [name for name, case in CASES.items() if (sweeps or name not in SWEPT) and (interprets or not case.graphed)]


@pytest.fixture(scope="module")
def root(tmp_path_factory, names):
    from tests.census.verdict import save_small  # here, so that the workers don't import it
    from tests.node.text.checkpoints import make_checkpoint
    from tests.node.text.lora.adapters import make_lora

    root = tmp_path_factory.mktemp("wide")
    for family in {CASES[name].family for name in names}:
        if family in OWN:
            make_checkpoint(root / family, **{"hidden_size": 64, "num_attention_heads": 4} | OWN[family])
            make_lora(root / f"{family}-lora", root / family, r=4, target_modules=["q_proj", "v_proj", "o_proj"])
        else:
            save_small(root / family, family)
    return root


@pytest.fixture(scope="module")
def results(root, names):
    return on_workers(WORKERS, work, root, names)


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in CASES])
def test_the_lead_gets_the_hidden_states_of_the_whole_model(root, results, name):
    hidden, _, _, replays = results[0][name]
    tolerance = 0.05 if "quantization" in CASES[name].settings else 2e-4  # quantized layers round their inputs
    torch.testing.assert_close(hidden, run(root, CASES[name])[0], atol=tolerance, rtol=0)
    assert bool(replays) == CASES[name].graphed


def test_on_the_native_kernels_no_bit_depends_on_the_replica_the_chunks_or_the_batch(results):
    installed_library()
    alone, in_company = results[0][None]
    assert alone.size and (alone == in_company).all()


def test_every_token_counts_once_for_each_of_its_experts_and_padding_does_not(results, names):
    for name in (name for name in names if CASES[name].family == "qwen3_moe"):
        assert sum(result[name][1] for result in results) == pytest.approx(2 * 2), name  # layers times choices


def test_a_worker_holds_only_its_share_of_a_copy_of_the_experts(results):
    names = "uneven experts", "two copies of the experts", "a copy for each worker"
    expert = (results[0][names[2]][2] - results[0][names[1]][2]) / 3  # the bytes of one of the six
    held = [[6 - (result[names[2]][2] - result[name][2]) / expert for result in results] for name in names]
    assert held == [[1, 2, 1, 2], [3] * 4, [6] * 4]


@pytest.mark.parametrize(
    ("family", "sharding", "advice"),
    [
        ("qwen3_moe", Sharding(dp_attention=8), r"6 experts out 8 ways. These would work: --moe-dp 2, 4, 8\."),
        ("gpt_oss", Sharding(dp_attention=4, cp=2, tp=2, ep=2), r"These would work: --moe-dp 2, 4, 8\."),
        ("mistral", Sharding(cp=2, moe_dp=2), "needs a model with experts"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_those_that_would(root, family, sharding, advice):
    for impl in ("auto", "transformers"):
        with pytest.raises(StartupError, match=advice):
            check_config(root / family, ModelSettings(model_impl=impl), sharding)
