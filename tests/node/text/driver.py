"""Stands in for the scheduler, so that a test can drive a runner."""

from pathlib import Path
from typing import Any

import torch

from adapter.results import Token
from adapter.roles import Role
from adapter.work import TextWork
from node.cache.scratch import Scratch
from node.settings import ModelSettings, WorkerSpec
from node.text.loading import load_whole
from node.text.runner import TextRunner
from node.text.step import Row, RowResult, TextStep

TABLE = 8  # blocks for each task


def load_runner(folder, settings, device="cpu", memory=2**32, draft=None, pictures=None) -> TextRunner:
    """As a rank of one worker loads it."""
    spec = WorkerSpec(role=Role.MIXED, device=device, memory=memory)
    return TextRunner(folder, settings, load_whole(folder, draft, settings, spec, None), pictures)


def make_runner(folder: Path, memory: int = 2**32, **settings: Any) -> TextRunner:
    return load_runner(folder, ModelSettings(**{"kv_blocks": 8 * TABLE, "speculate": "off"} | settings), memory=memory)


def drive(runner: TextRunner, *works: TextWork, chunk: int = 1000, start: int = 0) -> list[list[RowResult]]:
    """Runs the works together, each up to `max_tokens`, a stop token or an error. Gives each one's results."""
    results: list[list[RowResult]] = [[] for _ in works]
    fed = dict.fromkeys(range(len(works)), start)
    layout = runner.cache.layout
    stride = Scratch(layout, TABLE * layout.block_size).end
    while fed:
        rows = []
        for index, at in fed.items():
            given = works[index].prompt + works[index].output
            tokens, pages = given[at : at + chunk], Scratch(layout, TABLE * layout.block_size, index * stride)
            states = pages.states(at, at + max(len(tokens), 1))
            rows.append(Row(str(index), works[index], tokens, at, pages.tables, at + chunk >= len(given), states))
        for row, result in zip(rows, runner.run(TextStep(rows)), strict=True):
            index = int(row.task)
            results[index].append(result)
            fed[index] += row.count
            stopped = isinstance(result.value, Token) and result.value.id in row.work.stop_tokens
            if result.error or stopped or fed[index] + 1 == len(row.work.prompt) + row.work.max_tokens:
                del fed[index]
                runner.release(row.task)
    return results


def generate(runner: TextRunner, *works: TextWork, chunk: int = 1000, start: int = 0) -> list[list[int]]:
    results = drive(runner, *works, chunk=chunk, start=start)
    assert [result.error for task in results for result in task if result.error] == []
    return [[result.value.id for result in task if isinstance(result.value, Token)] for task in results]


@torch.inference_mode()
def own_logits(model: Any, tokens: list[int]) -> torch.Tensor:
    return model(torch.tensor([tokens]), use_cache=False).logits[0]
