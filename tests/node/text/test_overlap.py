"""Overlap scheduling. On a CPU, a runner takes the GPU's path: its tokens stay in a tensor for the next step."""

import math
import shutil
from itertools import accumulate

import pytest
import torch
from llguidance import LLMatcher
from msgspec import structs

from adapter.messages import Reason
from adapter.work import Sampling, TextWork
from node.settings import ModelSettings
from node.text import runner as runner_module
from node.text.step import Row, TextStep
from node.text.step_cost import StepCost
from tests.node.text.checkpoints import edit_tensors
from tests.node.text.driver import load_runner, make_runner
from tests.node.text.loop import ids, serve, watch

PROMPT = list(range(3, 43))
SAMPLINGS = {
    "seed": Sampling(1.0, top_k=50, min_p=0.01, seed=1),
    "repetition": Sampling(repetition_penalty=0.5),
    "counts": Sampling(logit_bias={7: 9.0, 8: 8.0}, frequency_penalty=2.0, presence_penalty=1.0),
    "min_tokens": Sampling(logit_bias={2: 100}, min_tokens=4),
    "logprobs": Sampling(0.7, seed=2, logprobs=2),
}
WORKS = [TextWork(PROMPT[i:], 9, stop_tokens=[2], sampling=sampling) for i, sampling in enumerate(SAMPLINGS.values())]
SCORED = [TextWork(PROMPT * 2, 2, prompt_logprobs=2), TextWork(PROMPT, 1, prompt_logprobs=0)]
EMBEDDED = TextWork(PROMPT[::-1], 1, embed=True)
GRAMMAR = TextWork([9], 3, sampling=Sampling(1.0, grammar=LLMatcher.grammar_from_regex("(ab)+")))


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def overlapping(request, monkeypatch):
    """Makes runners whose device is never found idle, as it would be with so small a model."""
    monkeypatch.setattr(runner_module, "is_idle", lambda device: False)

    def make(folder):
        if request.param != "cpu":
            return load_runner(folder, ModelSettings(kv_blocks=64, max_batch=8, speculate="off"), request.param)
        runner = make_runner(folder, kernels="torch")  # the native kernels take tokens only from the host
        runner._on_device = True
        return runner

    return make


def drains(trace):
    """How often the device was left with no step."""
    return list(accumulate(1 if event == "(" else -1 for event in trace)).count(0)


def numbers(value):
    """All the numbers in nested structs and lists."""
    if isinstance(value, int | float | None):
        return [value]
    return [x for part in (value if isinstance(value, list | tuple) else structs.astuple(value)) for x in numbers(part)]


def test_every_kind_of_step_is_launched_ahead_and_gives_the_cpus_results(folder, plain, overlapping):
    runner, works = overlapping(folder), [*WORKS, *SCORED, EMBEDDED]
    trace = watch(runner)
    found, expected = (serve(each, *works, slots=8, step_tokens=24) for each in (runner, plain))
    assert (ids(found), drains(trace)) == (ids(expected), 1)
    for answer, wanted in zip(found, expected, strict=True):
        assert numbers([answer.tokens, answer.others]) == pytest.approx(
            numbers([wanted.tokens, wanted.others]), abs=1e-3
        )


@pytest.mark.parametrize("work", WORKS, ids=SAMPLINGS)
def test_a_task_that_is_taken_over_goes_on_as_it_would_have(folder, plain, overlapping, work):
    [whole] = ids(serve(plain, work))
    assert ids(serve(overlapping(folder), structs.replace(work, output=whole[:2]))) == [whole[2:]]


def test_a_grammar_waits_for_its_last_token(folder, plain, overlapping):
    trace = watch(runner := overlapping(folder))
    assert ids(serve(runner, GRAMMAR, *WORKS[1:3])) == ids(serve(plain, GRAMMAR, *WORKS[1:3]))
    assert "".join(trace).startswith("()()()(()(")


def test_a_step_that_has_ended_is_collected_before_the_next_is_launched(folder, overlapping, monkeypatch):
    trace = watch(runner := overlapping(folder))
    monkeypatch.setattr(runner_module, "is_idle", lambda device: True)
    serve(runner, TextWork([9], 3))
    assert "".join(trace) == "()()()"


@pytest.mark.parametrize(("short", "expected"), [(True, "(())(())"), (False, "(()()())")])
def test_a_first_token_does_not_wait_for_a_launch_that_outlasts_its_step(
    folder, overlapping, monkeypatch, short, expected
):
    monkeypatch.setattr(StepCost, "is_short", lambda *_: short)
    trace = watch(runner := overlapping(folder))
    serve(runner, TextWork(PROMPT[:16], 1), TextWork(PROMPT[16:32], 1), step_tokens=8)  # two chunks each
    assert "".join(trace) == expected


@pytest.mark.parametrize("when", ["fail_launch", "fail_collect"])
@pytest.mark.parametrize(("length", "delivered"), [(1, 1), (40, 0)], ids=["decode", "prefill"])
def test_out_of_memory_fails_its_batch_and_the_step_behind_but_not_the_rank(
    folder, plain, overlapping, when, length, delivered
):
    works = [TextWork(PROMPT[:length], 6, sampling=SAMPLINGS["counts"]), WORKS[2]]
    watch(runner := overlapping(folder), **{when: 1})
    (failed, spared), expected = serve(runner, *works, slots=1, step_tokens=16), ids(serve(plain, *works))
    assert (failed.returned.reason, failed.returned.message) == (Reason.ERROR, "OutOfMemoryError: no room")
    assert [failed.ids, spared.ids] == [expected[0][:delivered], expected[1]]


def test_a_row_that_meets_nan_fails_alone_though_its_next_step_is_launched(folder, tmp_path, overlapping):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path, lambda weights: weights["model.embed_tokens.weight"][77].fill_(math.nan))
    bad = TextWork([77], 4, sampling=Sampling(1.0, top_p=0.5, frequency_penalty=1.0, logprobs=1))
    failed, spared = serve(overlapping(tmp_path), bad, WORKS[2])
    assert (failed.ids, "NaN" in failed.returned.message) == ([], True)
    assert [spared.ids] == ids(serve(make_runner(tmp_path), WORKS[2]))


def test_an_error_that_the_device_keeps_raising_ends_the_loop(folder, monkeypatch):
    def synchronize():
        raise torch.AcceleratorError("an illegal memory access was encountered")

    runner = make_runner(folder)
    watch(runner, fail_launch=0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with pytest.raises(torch.AcceleratorError):
        serve(runner, WORKS[0])


@pytest.mark.parametrize("overlapping", [pytest.param("cuda:0", marks=pytest.mark.gpu)], indirect=True)
def test_launching_never_waits_for_the_gpu(folder, overlapping):
    runner, works = overlapping(folder), [*WORKS, *SCORED, EMBEDDED, GRAMMAR]
    prompts = [Row(str(i), w, w.prompt, 0, [list(range(6 * i, 6 * i + 6))], True) for i, w in enumerate(works)]
    decodes = [structs.replace(row, tokens=[], start=len(row.tokens)) for row in prompts[: len(WORKS)]]
    torch.cuda.set_sync_debug_mode("error")
    try:
        launched = [runner.launch(TextStep(rows)) for rows in (prompts, decodes)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {result.error for collect in launched for result in collect()} == {None}
