"""A rank starts, and runs every kind of step, on `cuda` tensors that have no values."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch.distributed as dist
from llguidance import LLMatcher
from msgspec import structs
from torch.testing._internal.distributed.fake_pg import FakeStore

from adapter.work import Sampling, TextWork, ThinkingBudget
from node.cache.layout import Cache
from node.cache.scratch import Scratch
from node.cache.tables import State
from node.kernels.batch import Batch
from node.settings import ModelSettings, Sharding
from node.text.graphs import with_graphs
from node.text.layers.norm import RmsNorm
from node.text.layers.part import Part
from node.text.models.model import load_model
from node.text.pipeline import run_stage
from node.text.step import Row, TextStep
from tests.census.verdict import save_small
from tests.fake_gpu import fake_gpu
from tests.node.text.checkpoints import make_checkpoint
from tests.node.text.driver import load_runner
from tests.node.text.wide.workers import Texts, start_worker

pytestmark = pytest.mark.interpreted

SETTINGS = {"dtype": "bfloat16", "max_batch": 2, "max_batch_tokens": 16, "max_model_len": 64, "kv_blocks": 200}
FULL_SAMPLING = Sampling(
    0.8, top_k=40, top_p=0.9, min_p=0.01, seed=1, logprobs=3, min_tokens=9, logit_bias={7: 2.0},
    repetition_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.1, allowed_tokens=b"\xf7" * 33,
    bad_words=[[9], [9, 10]], thinking_budget=ThinkingBudget(0, "", "<|im_start|>", [1]),
)  # fmt: skip
PROMPT = [5, 6, 7, 8]
own, theirs = partial(make_checkpoint, num_hidden_layers=2), partial(save_small, num_hidden_layers=2)
MODELS = {
    "dense": own,
    "experts": partial(own, family="qwen3_moe"),
    "windows, sinks and experts with biases": partial(theirs, model_type="gpt_oss"),
    "latent attention": partial(save_small, model_type="deepseek_v3"),
    "gated delta hybrid": partial(
        theirs, model_type="qwen3_5_moe_text", layer_types=["linear_attention", "full_attention"]
    ),
    "mamba-2 hybrid": partial(save_small, model_type="nemotron_h"),
    "dynamic rope": partial(own, rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}),
}


@contextmanager
def started(folder, capability=90, **settings):
    with fake_gpu(capability) as gpu:
        yield gpu, load_runner(folder, ModelSettings(**SETTINGS | settings, speculate="off"), "cuda:0", 2**34)


def step(runner, work, rows, tokens, start, *, last=True):
    """Rows of the tasks numbered `rows`. All use the same pages, which hold nothing."""
    pages = Scratch(runner.cache.layout, 16)
    states = pages.states(start, start + max(len(tokens), 1))
    return [Row(str(row), work, tokens, start, pages.tables, last, states) for row in rows]


def verifying(runner, work, count, proposed):
    """Rows with proposals after the first token of the output, and a state for each position."""
    rows = step(runner, work, range(count), [5] * (1 + proposed), 4)
    states = [State(at, state.pages) for state in rows[0].states[:1] for at in range(4, 6 + proposed)]
    return [structs.replace(row, states=states, proposed=proposed) for row in rows]


def launches(gpu, runner, *steps):
    """Those of each step. Each is launched before the one before it is collected."""
    counts, collects = [], []
    for rows in steps:
        with gpu.never_waiting() as launched:
            collects.append(runner.launch(TextStep(rows)))
        counts.append(launched)
    assert [result.error for collect in collects for result in collect() if result.error] == []
    for task in {row.task for rows in steps for row in rows}:
        runner.release(task)
    return counts


def life(runner, work, rows):
    """A chunk of the prompts, their ends, a decode step, and one beside new prompts."""
    old, new = range(rows), range(rows, 2 * rows)
    return (
        step(runner, work, old, PROMPT[:2], 0, last=False),
        step(runner, work, old, PROMPT[2:], 2),
        step(runner, work, old, [], 4),
        step(runner, work, old, [], 5) + step(runner, work, new, PROMPT, 0),
    )


@pytest.mark.parametrize("save", MODELS.values(), ids=MODELS)
def test_no_step_waits_or_launches_more_for_more_rows_and_a_small_one_is_a_graph(tmp_path, save):
    save(tmp_path)
    with started(tmp_path) as (gpu, runner):
        assert runner.summary.endswith("triton kernels, CUDA graphs")
        replayed, few, many = (launches(gpu, runner, *life(runner, TextWork(PROMPT, 9), rows)) for rows in (1, 9, 24))
        replayed += launches(gpu, runner, verifying(runner, TextWork(PROMPT, 9, [5]), 2, 6))
        assert [(each.count("graph"), "store" in each) for each in replayed] == [(1, False)] * 5
        assert not any("graph" in each for each in few)  # these are larger than any graph
        assert list(map(len, few)) == list(map(len, many))


def test_verifying_never_waits_and_is_a_graph_however_many_rows_have_proposals(tmp_path):
    work = TextWork(PROMPT, 9, [5], sampling=structs.replace(FULL_SAMPLING, thinking_budget=None))
    with started(own(tmp_path), max_batch=32, max_batch_tokens=64, max_model_len=128) as (gpu, runner):
        for count, proposed in [(1, 8), (31, 1)]:
            [launched] = launches(gpu, runner, verifying(runner, work, count, proposed))
            assert (launched.count("graph"), "store" in launched) == (1, False)


@pytest.mark.parametrize(("quantization", "product"), [("int4", "multiply"), ("fp8", "_scaled_mm_v2")])
def test_quantized_weights_and_an_fp8_cache_never_wait_and_are_in_graphs(tmp_path, quantization, product):
    own(tmp_path, "qwen3_moe", hidden_size=64)
    with started(tmp_path, quantization=quantization, kv_cache_dtype="fp8") as (gpu, runner):
        assert "CUDA graphs" in runner.summary
        assert all(product in graph and "grouped" not in graph for graph in gpu.graphs)
        few, many = (launches(gpu, runner, *life(runner, TextWork(PROMPT, 9), rows)) for rows in (9, 24))
        assert list(map(len, few)) == list(map(len, many))


def test_no_way_of_sampling_scoring_or_embedding_waits_or_launches_more_for_more_rows(tmp_path):
    with started(own(tmp_path), enforce_eager=True) as (gpu, runner):
        assert runner.summary == "bfloat16, triton kernels"
        constrained = Sampling(1.0, grammar=LLMatcher.grammar_from_regex("(ab)+"))
        for work, steps in [
            (TextWork(PROMPT, 9, stop_tokens=[2], sampling=FULL_SAMPLING), slice(None)),
            (TextWork(PROMPT, 1, prompt_logprobs=2), slice(2)),
            (TextWork(PROMPT, 1, embed=True), slice(2)),
            (TextWork(PROMPT, 9, stop_tokens=[2], sampling=constrained), slice(2)),
        ]:
            _, few, many = (launches(gpu, runner, *life(runner, work, rows)[steps]) for rows in (24, 2, 24))
            assert list(map(len, few)) == list(map(len, many)), work


@pytest.mark.parametrize(("capability", "product"), [(80, "grouped"), (90, "_grouped_mm")])
def test_launches_do_not_grow_with_the_number_of_experts(tmp_path, capability, product):
    graphs = []
    for experts in (4, 64):
        with started(own(tmp_path / str(experts), "qwen3_moe", num_experts=experts), capability) as (gpu, _):
            graphs.append(gpu.graphs[1])
    assert graphs[0] == graphs[1]
    assert graphs[0].count(product) == 2  # in its one layer of experts


def test_a_dense_layer_is_ten_kernels_or_seven_for_one_token(tmp_path):
    with started(own(tmp_path)) as (gpu, _):
        assert [len(graph) for graph in gpu.graphs[1:]] == [2 * 10 + 2, 2 * 7 + 2]  # and the embedding and last norm


def test_a_model_whose_code_waits_for_the_gpu_runs_without_graphs_and_says_so(tmp_path, monkeypatch):
    normalize = RmsNorm.__call__
    monkeypatch.setattr(RmsNorm, "__call__", lambda norm, x: x if x.isnan().any() else normalize(norm, x))
    with started(own(tmp_path, "qwen3_moe")) as (gpu, runner):
        assert (runner.summary, gpu.graphs) == (
            "bfloat16, triton kernels, no CUDA graphs (its code waits for the GPU)",
            [],
        )
        assert not runner.run(TextStep(step(runner, TextWork(PROMPT, 1), [0], PROMPT, 0)))[0].error


@pytest.mark.parametrize(
    ("name", "sharding", "worker"),
    [
        ("experts", Sharding(tp=2, ep=2, pp=2), 0),
        ("experts", Sharding(tp=2, pp=2), 3),
        ("dynamic rope", Sharding(tp=2), 1),
        ("windows, sinks and experts with biases", Sharding(tp=2, pp=2), 3),
        ("gated delta hybrid", Sharding(tp=2, pp=2), 0),
        ("mamba-2 hybrid", Sharding(tp=3), 0),
        ("latent attention", Sharding(tp=5), 0),  # it has no head
    ],
)
def test_a_shards_collectives_are_in_its_graphs_and_no_stage_waits_for_another(tmp_path, name, sharding, worker):
    MODELS[name](tmp_path)
    dist.init_process_group("fake", rank=worker, world_size=sharding.workers, store=FakeStore())
    try:
        with fake_gpu() as gpu:
            settings = ModelSettings(**SETTINGS)
            shard = load_model(tmp_path, settings, "cuda:0", Part.joined(sharding, worker))
            pages = Scratch(shard.cache_layout, 64)
            model = with_graphs(shard, cache := Cache(shard.cache_layout, pages.end, "cuda:0"), settings)
            forward = model.forward if sharding.pp == 1 else lambda *call: run_stage(model, *call)()
            with gpu.never_waiting() as launched:
                for length in (1, 64):
                    batch = Batch([([3] * length, 0, *pages.tables)] * 2, [pages.states(0, length)] * 2)
                    forward(batch, cache, batch.last_tokens)
            assert launched.count("graph") == 1
            assert ("recv_" in launched) == (sharding.pp > 1)
            assert all("allreduce_" in graph and "recv_" not in graph for graph in gpu.graphs)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("name", "sharding", "worker"),
    [
        ("experts", Sharding(dp_attention=2, cp=2, tp=2), 0),
        ("experts", Sharding(dp_attention=2, pp=2), 1),  # it is idle
        ("windows, sinks and experts with biases", Sharding(cp=2, pp=2), 0),
        pytest.param("latent attention", Sharding(dp_attention=4, moe_dp=2), 0, marks=pytest.mark.sweep),
        pytest.param("gated delta hybrid", Sharding(cp=2), 1, marks=pytest.mark.sweep),
    ],
)
def test_a_holders_small_step_is_a_graph_and_a_large_one_waits_only_for_counts(tmp_path, name, sharding, worker):
    MODELS[name](tmp_path)
    dist.init_process_group("fake", rank=worker, world_size=sharding.workers, store=FakeStore())
    try:
        with fake_gpu() as gpu:
            part = Part.joined(sharding, worker)
            model, cache = start_worker(tmp_path, ModelSettings(**SETTINGS), part, device="cuda:0")
            texts = Texts(model, [64])
            with gpu.never_waiting() as launched:
                for row in [(0, 0, 9), (0, 9, 10)]:
                    model.forward(texts.batch([row]), cache, [0])
                    part.dispatch.expert_tokens()
            assert launched.count("graph") == 2 and "store" not in launched
            assert all({"allgather_", "alltoall_base_"} <= set(graph) for graph in gpu.graphs)
            with pytest.raises(RuntimeError, match="synchronizing"), gpu.never_waiting():
                model.forward(texts.batch([(0, 0, 64)]), cache, [63])
            hidden = model.forward(texts.batch([(0, 0, 64)]), cache, [63])
            assert hidden.is_cuda and len(hidden) == (worker == 0)
    finally:
        dist.destroy_process_group()
