"""Each cause of a miss is named, and its advice helps."""

import json

import pytest
from typer.testing import CliRunner

from adapter.roles import Role
from baton.cli import app
from baton.simulate.costs import Costs
from baton.simulate.misses import Miss, explain
from baton.simulate.run import simulate
from baton.trace import Record
from router.settings import DispatchSettings

BASE = "--duration 6 --prefill 1 --decode 1 --split always --load 4:500/16"
# The cause, flags that bring it about, words of its advice, and flags that follow them.
CASES = [
    (Miss.TOO_LONG, "--load 1:2000/4 --cache-tokens 1024", "raise --cache-tokens", "--cache-tokens 20000"),
    (Miss.SLOW_PROMPT, "--load 0.5:20000/2 --prefill 3", "raise --prefill-speed", "--prefill-speed 20000"),
    (Miss.PREFILL_BUSY, "--load 4:6000/2", "Add prefill ranks", "--prefill 5"),
    (Miss.PREFILL_BUSY, "--load 4:6000/2 --max-batch 2 --max-queue 1", "Add prefill ranks", "--prefill 6 --decode 6"),
    (Miss.SLOTS_FULL, "--load 4:64/80 --max-batch 2", "Raise --max-batch", "--max-batch 16"),
    (Miss.CACHE_FULL, "--load 4:500/80 --cache-tokens 1500", "Add decode ranks", "--decode 4"),
    (Miss.SLOW_LINK, "--link-speed 3e8", "--split auto", "--split auto"),
    (Miss.SLOW_STEP, "--decode-speed 8", "raise --decode-speed", "--decode-speed 40"),
    (Miss.LARGE_BATCH, "--load 8:500/30 --context-speed 6e4", "Add decode ranks", "--decode 4"),
]


@pytest.mark.parametrize(("miss", "flags", "advice", "remedy"), CASES)
def test_a_miss_is_explained_and_its_advice_helps(tmp_path, miss, flags, advice, remedy):
    def run(flags):
        output = CliRunner().invoke(app, ["simulate", *flags.split(), "--output", str(tmp_path / "plan")]).output
        return output, json.loads((tmp_path / "plan.json").read_text())["layouts"][0]

    output, before = run(f"{BASE} {flags}")
    assert next(iter(before["misses"])) == miss, before["misses"]
    assert before["attainment"] + sum(before["misses"].values()) == pytest.approx(1)
    assert advice in (explanation := explain(miss, by_model=False))
    assert f"% {miss}" in output and f"{miss}: {explanation}" in output

    output, after = run(f"{BASE} {flags} {remedy}")
    assert after["attainment"] >= 0.9 and explanation not in output, after["misses"]


@pytest.mark.parametrize(("tokens", "misses"), [(2048, {Miss.STALLED: 0.5}), (512, {})])
def test_a_prompt_stalls_a_stream_unless_steps_are_short(tokens, misses):
    records = [Record(0, 10, 100, ()), Record(500, 4000, 1, ())]
    assert simulate([Role.MIXED], records, Costs(max_batch_tokens=tokens), DispatchSettings()).misses == misses
