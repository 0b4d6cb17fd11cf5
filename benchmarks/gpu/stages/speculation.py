"""Verifying replays CUDA graphs and gives right tokens, and n-grams cost next to nothing where they can't help.

No real proposer could guess a random model's text, so a rank's scheduler and step loop run in this process, with one
that has seen the text before.
"""

import gc
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from random import Random
from unittest import mock

import torch

from adapter.roles import Role, Stage
from adapter.work import Sampling, TextWork
from benchmarks.gpu.answers import PENALTIES, Answer, Answers, random_prompt
from benchmarks.gpu.check import Check, Wrong
from benchmarks.gpu.models import LLAMA_LAYERS, QWEN3_5_LAYERS, checkpoint
from benchmarks.gpu.reference import judge
from node.settings import ModelSettings, WorkerSpec
from node.text.graphs import GraphedModel
from node.text.loading import load_whole
from node.text.runner import TextRunner
from node.text.speculation.ngrams import NgramProposer
from tests.node.text.loop import ids, serve
from tests.node.text.speculation.oracle import Oracle

SHAPES = {"dense": LLAMA_LAYERS, "hybrid": QWEN3_5_LAYERS}
SETTINGS = ModelSettings(max_batch=32, max_batch_tokens=128, max_model_len=2048, speculate="off")
SIZES = {"slots": SETTINGS.max_batch, "step_tokens": SETTINGS.max_batch_tokens}
TARGET = 0.97  # of the speed with no proposer
ROUNDS = 3


def run(check: Check) -> None:
    for name, shape in SHAPES.items():
        with check.part(f"{name}: tokens"):
            folder = checkpoint(check, f"{shape.model_type}-layers", shape)
            answers = _run_rank(check, name, folder)
            gc.collect()  # the judge needs the rank's memory
            torch.cuda.empty_cache()
            judge(check, folder, answers, f"{name}: ")


def _run_rank(check: Check, name: str, folder: Path) -> Answers:
    spec = WorkerSpec(role=Role.MIXED, device="cuda:0" if check.on_gpu else "cpu", memory=2**35)
    allocate = partial(torch.empty, dtype=torch.uint8, device=spec.device)
    runner = TextRunner(folder, SETTINGS, load_whole(folder, None, SETTINGS, spec, allocate))
    if check.on_gpu and not isinstance(runner.model, GraphedModel):
        raise Wrong(f"the rank has {runner.summary}")
    rng, vocabulary = Random(0), runner.card.vocab_size
    kinds = {
        "verified": ([1, 15, 300, *[40] * (17 if check.on_gpu else 1)], Sampling(logprobs=0)),
        "verified with penalties": ([24, 24], Sampling(**PENALTIES)),
    }
    answers = {}
    for kind, (lengths, sampling) in kinds.items():
        prompts = [random_prompt(length, vocabulary, rng) for length in lengths]
        # They end one by one, so the batch passes through several graphs.
        works = [TextWork(prompt, 24 + 2 * index, sampling=sampling) for index, prompt in enumerate(prompts)]
        answers[kind] = _verify(check, f"{name}: {kind}", runner, works)
    if name == "dense":
        for streams in (1, 32) if check.on_gpu else (1,):
            _time_ngrams(check, runner, streams)
    return answers


def _verify(check: Check, name: str, runner: TextRunner, works: Sequence[TextWork]) -> list[Answer]:
    runner.proposer = None
    runner.proposer = oracle = Oracle(works, serve(runner, *works, **SIZES))
    model = runner.model._model if check.on_gpu else runner.model
    with mock.patch.object(model, "forward", wraps=model.forward) as eager:
        found = serve(runner, *works, **SIZES)
    text = f"{oracle.accepted} proposals accepted and {oracle.rejected} rejected"
    text += f"; {eager.call_count} steps had no graph" * check.on_gpu
    right = oracle.accepted and oracle.rejected and not (check.on_gpu and eager.called)
    check.report(name, "ok" if right else "failed", text, accepted=oracle.accepted, rejected=oracle.rejected)
    return [
        Answer(work.prompt, tokens, [t.score.logprob for t in each.tokens if t.score], work.sampling.logprobs is None)
        for work, each, tokens in zip(works, found, ids(found), strict=True)
    ]


def _time_ngrams(check: Check, runner: TextRunner, streams: int) -> None:
    """The worst case: a text with few distinct tokens, so that n-grams always match, and so hot that few are right."""
    vocabulary, tokens = runner.card.vocab_size, 512 if check.on_gpu else 64
    bias = dict.fromkeys(range(3, 35), 1e4)
    works = [TextWork([3], tokens, sampling=Sampling(100.0, seed=seed, logit_bias=bias)) for seed in range(streams)]

    def seconds(*works: TextWork, **options: object) -> float:
        began = time.perf_counter()
        ids(serve(runner, *works, **SIZES, **options))
        return time.perf_counter() - began

    runner.proposer, prompt = None, random_prompt(1024, vocabulary, Random(1))
    speeds = {Stage.PREFILL: len(prompt) / seconds(TextWork(prompt, 1)), Stage.DECODE: tokens / seconds(works[0])}
    times = []
    for runner.proposer in (None, NgramProposer()) * ROUNDS:
        times.append(seconds(*works, speeds=speeds))
    share = min(times[::2]) / min(times[1::2])
    # A rehearsal has no target: its text ends within the proposer's first trial, and its steps are under a millisecond.
    text = f"{share:.1%} of the speed with no proposer" + f" (target {TARGET:.0%})" * check.on_gpu
    missed = check.on_gpu and share < TARGET
    check.report(f"n-grams that miss, batch of {streams}", "missed" if missed else "ok", text, share=share)
