"""CUDA graphs. On a CPU, Triton's interpreter and a tape stand in for a GPU and its graphs."""

from itertools import pairwise
from unittest import mock

import pytest
import torch
from msgspec import structs

from adapter.work import Sampling, TextWork
from node.settings import ModelSettings
from node.text import graphs
from node.text.graphs import steps_up_to
from node.text.models import decoder
from node.text.models.transformers import model as transformers_model
from node.text.step import Row, TextStep
from tests.census.verdict import save_small
from tests.node.kernels.gpu.devices import triton_kernels
from tests.node.text.checkpoints import FAMILIES, make_checkpoint
from tests.node.text.driver import load_runner, make_runner
from tests.node.text.loop import ids, serve, watch
from tests.node.text.speculation.oracle import Oracle
from tests.node.text.tape import record_on_tape

WORKS = [
    TextWork(list(range(3, 17)), 6),
    TextWork([9, 8], 3, sampling=Sampling(1.0, top_k=50, seed=1)),
    TextWork([40], 5, sampling=Sampling(0.7, min_p=0.01, seed=2)),
]
HYBRID = {
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
}  # fmt: skip
everywhere = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.interpreted), pytest.param("cuda:0", marks=pytest.mark.gpu)]
)


def gpu_runner(folder, memory=2**32, **settings):
    return load_runner(folder, ModelSettings(**settings, speculate="off"), "cuda:0", memory)


def graphed(folder, device, largest=1, **settings):
    settings = {"kv_blocks": 8, "max_batch": largest, "max_batch_tokens": 24} | settings
    if device != "cpu":
        runner = gpu_runner(folder, **settings)
    else:
        with pytest.MonkeyPatch.context() as patch:
            for module in (decoder, transformers_model):
                patch.setattr(module, "choose_kernels", lambda _, device, dtype: triton_kernels(device, dtype))
            patch.setattr(graphs, "CudaRecorder", lambda: record_on_tape)
            runner = make_runner(folder, **settings)
    assert runner.summary.endswith("triton kernels, CUDA graphs")
    runner.cache.pages.fill_(255)  # NaN
    return runner


def test_padding_adds_at_most_a_quarter_to_a_batch_of_64_or_more():
    sizes = steps_up_to(1024)
    assert max(larger / size for size, larger in pairwise(sizes) if size >= 64) == 1.25
    assert (steps_up_to(1), steps_up_to(13), sizes[-1]) == ([1], [1, 2, 4, 8, 13], 1024)


@everywhere
def test_steps_launched_ahead_on_padded_graphs_give_the_plain_tokens(folder, plain, device):
    runner, stop = graphed(folder, device, 4), ids(serve(plain, WORKS[0]))[0][3]
    works = [structs.replace(WORKS[0], stop_tokens=[stop]), *WORKS[1:], TextWork([5, 6, 7], 3)]
    trace = watch(runner)
    assert ids(serve(runner, *works, slots=3)) == ids(serve(plain, *works))
    assert "".join(trace).startswith("(()(")


@everywhere
def test_a_hybrid_that_transformers_defines_replays_its_states_and_positions_and_verifies_on_graphs(tmp_path, device):
    save_small(tmp_path, "qwen3_5_text", **HYBRID)
    runner, works = graphed(tmp_path, device, 4, kv_blocks=64), [structs.replace(work, max_tokens=6) for work in WORKS]
    runner.proposer = oracle = Oracle(works, expected := serve(make_runner(tmp_path), *works))
    with mock.patch.object(runner.model._model, "forward") as eager:
        assert ids(serve(runner, *works, slots=3)) == ids(expected)
    assert oracle.accepted and oracle.rejected and not eager.called


@everywhere
def test_quantized_weights_and_an_fp8_cache_replay_with_the_reference_kernels_tokens(tmp_path, device):
    make_checkpoint(tmp_path, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, intermediate_size=32)
    settings, work = {"quantization": "int4", "kv_cache_dtype": "fp8"}, TextWork([9, 8], 2)
    expected = ids(serve(make_runner(tmp_path, kernels="torch", **settings), work))
    assert ids(serve(graphed(tmp_path, device, max_batch_tokens=4, **settings), work)) == expected


@everywhere
def test_neither_recording_nor_padding_writes_to_the_cache(folder, device):
    runner = graphed(folder, device, 4)

    def feed(tokens, start, *blocks):
        rows = [Row(str(block), TextWork(tokens, 1), tokens, start, [[block] * 2], True) for block in blocks]
        assert not any(result.error for result in runner.run(TextStep(rows)))

    feed([7], 0, 0, 1, 2, 3)
    runner.cache.pages.fill_(255)
    feed([8], 0, 4, 5, 6)  # on the same graph, whose last row held block 3
    feed([9, 10], 0, 4)
    assert (runner.cache.pages != 255).any(1).tolist() == [block in (4, 5, 6) for block in range(8)]


@everywhere
def test_short_steps_with_prompts_replay_graphs_too_unless_they_have_too_many_rows(folder, plain, device):
    runner, works = graphed(folder, device, 2), [TextWork([5 + row, 6], 2) for row in range(3)]
    with mock.patch.object(runner.model._model, "forward", wraps=runner.model._model.forward) as eager:
        assert ids(serve(runner, *WORKS, slots=2, step_tokens=9)) == ids(serve(plain, *WORKS))
        assert eager.call_count == 0
        assert ids(serve(runner, *works, slots=3)) == ids(serve(plain, *works))
        assert [len(call.args[0]) for call in eager.call_args_list] == [6, 3]


@everywhere
def test_graphs_still_hold_after_a_step_that_is_larger_than_the_limit(folder, plain, device):
    runner, work = graphed(folder, device), TextWork(list(range(3, 40)), 3)
    assert ids(serve(runner, work)) == ids(serve(plain, work))


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_every_family_gives_the_cpus_float32_tokens(tmp_path, family, kernels):
    works = [TextWork(list(range(3, 3 + 11 * count)), 4 + count) for count in range(1, 8)]
    runner = gpu_runner(make_checkpoint(tmp_path, family), kernels=kernels, max_batch=8, max_batch_tokens=32)
    assert ("CUDA graphs" in runner.summary) == (kernels == "auto"), runner.summary
    assert ids(serve(runner, *works, slots=8, step_tokens=32)) == ids(serve(make_runner(tmp_path), *works))


@pytest.mark.gpu
def test_a_profiled_rank_fills_its_memory_and_stays_within_it(tmp_path):
    make_checkpoint(tmp_path, vocab_size=32_000, max_position_embeddings=2**17)
    runner = gpu_runner(tmp_path, 8 * 2**30)
    ids(serve(runner, *[TextWork([5] * 100, 4, sampling=Sampling(1.0, top_p=0.9, logprobs=1))] * 64))
    assert 5 * 2**30 < runner.cache.pages.nbytes < torch.cuda.max_memory_reserved() < 8 * 2**30
