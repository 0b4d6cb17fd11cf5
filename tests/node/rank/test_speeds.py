"""A rank's speeds set its prompt budgets, so they must hold for steps of the size that it really runs."""

from types import SimpleNamespace

import pytest
import torch

from adapter.payload import Payload
from adapter.roles import Role, Stage
from node.cache.layout import CacheLayout, KvShape
from node.rank.boot import text
from node.settings import ModelSettings
from node.text.layers.part import WHOLE
from node.text.step import RowResult
from tests.scripted.runtime import scripted
from tests.scripted.toys import TEXT_CARD

IDENTITY = Payload(
    splitwise_role=Role.DECODE,
    block_size=16,
    max_block_num=256,
    max_input_token_num=4096,
    **dict.fromkeys(["rank_id", "boot_id", "model", "fingerprint", "layout", "card_id"], "test"),
)


class SimulatedRunner:
    """Its clock moves by a cost model. Each new size of step first takes a second to compile, as on a GPU."""

    card, proposer = TEXT_CARD, None
    model = SimpleNamespace(part=WHOLE)
    cache = SimpleNamespace(layout=CacheLayout([KvShape(1, 16)], torch.float32, ModelSettings(), 4096))

    def __init__(self, fixed_seconds, tokens_per_second, eager_seconds=0):
        self.cost = lambda tokens: fixed_seconds + eager_seconds * (tokens > 1) + tokens / tokens_per_second
        self.now, self.sizes = 0.0, []

    def run(self, step):
        (row,) = step.rows
        self.now += self.cost(row.count) + (row.count not in self.sizes)
        self.sizes.append(row.count)
        return [RowResult()]

    def release(self, task):
        pass


def warm_up(runner, monkeypatch):
    monkeypatch.setattr(text, "time", SimpleNamespace(perf_counter=lambda: runner.now))
    return text._warm_up(runner, IDENTITY, 2048)


@pytest.mark.parametrize(
    ("fixed", "speed", "eager"),
    [(0.01, 30_000, 0), (0.003, 80_000, 0.012), (0.012, 600, 0)],
    ids=["like a GPU", "like a GPU with graphs", "like a CPU"],
)
def test_warm_up_finds_the_speeds_of_a_full_step(monkeypatch, fixed, speed, eager):
    speeds, eager_seconds = warm_up(SimulatedRunner(fixed, speed, eager), monkeypatch)
    assert speeds[Stage.PREFILL] == pytest.approx(speed, rel=0.1)
    assert 1 / speeds[Stage.DECODE] == pytest.approx(fixed, rel=0.15)
    assert eager_seconds == pytest.approx(eager + 1 / speed)


def test_a_slow_device_is_not_warmed_up_with_long_prompts(monkeypatch):
    warm_up(runner := SimulatedRunner(0.1, 50), monkeypatch)
    assert max(runner.sizes) == 32


@scripted
def test_short_prompts_do_not_drag_down_the_speed_of_prefill(cluster):
    (rank,) = yield from cluster.start("mixed", blocks=1024, step_tokens=512)
    rank.scheduler.speeds[Stage.PREFILL] = 30_000.0
    rank.device.seconds = lambda step: 0.01 + sum(row.count for row in step.rows) / 30_000
    for token in range(20):
        yield cluster.done(cluster.submit([token] * 30, 1))
    assert rank.scheduler.speeds[Stage.PREFILL] == pytest.approx(30_000, rel=0.05)

    rank.device.seconds = lambda step: 0.01 + sum(row.count for row in step.rows) / 15_000
    for token in range(20, 40):
        yield cluster.done(cluster.submit([token] * 500, 1))
    assert rank.scheduler.speeds[Stage.PREFILL] == pytest.approx(15_000, rel=0.05)


@scripted
def test_a_prefill_rank_that_turns_slow_is_avoided_although_it_gets_only_short_prompts(cluster):
    slow, fast, _ = yield from cluster.start("prefill", "prefill", "decode", blocks=1024, step_tokens=512)
    for rank, slowness in ((slow, 50), (fast, 1)):
        rank.scheduler.speeds[Stage.PREFILL] = 30_000.0
        rank.device.seconds = lambda step, slowness=slowness: slowness * (0.01 + step.rows[0].count / 30_000)
    yield cluster.sleep(1)
    for token in range(20):
        yield cluster.done(cluster.submit([token] * 200, 2))
    assert (len(slow.device.steps), len(fast.device.steps)) == (1, 19)
