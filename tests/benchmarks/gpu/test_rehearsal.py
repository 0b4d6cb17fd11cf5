"""Every stage of `make gpu-check` passes on toy models."""

import importlib
import json
import signal
import subprocess
import sys
import time

import pytest

from benchmarks.gpu.__main__ import SHARES
from benchmarks.gpu.check import Check
from benchmarks.gpu.stages import models, quantized
from tests.processes import PATIENCE

TOKENS = {f"tokens, {kind}" for kind in ("decode", "chunked prefill", "penalties", "timed decode")}


def expected_findings(stage):
    return {
        "tests": {"tests"},
        "serve": {"ready", "decode, batch of 1", "prefill, 1 x 256 tokens", *TOKENS},
        "handoff": {"handoff", "without a handoff", "kill", "restart", "tokens, through a kill"},
        "models": {f"{case}: {name}" for case in models.CASES for name in TOKENS},
        "quantized": {f"{case}: tokens, decode" for case in quantized.CASES} | {"product, int8", "product, fp4"},
        "speculation": {"dense: tokens, verified", "hybrid: tokens, verified with penalties", "hybrid: verified"},
        "lora": {"base: tokens, mixed batch", "rank-40: tokens, mixed batch", "speed"},
        "vision": {"qwen3_vl: tokens, pictures"},
        "image": {"pixels", "speed"},
        "video": {"frames", "resumed", "speed"},
    }[stage]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("stages", [["tests"], pytest.param([*SHARES], marks=pytest.mark.sweep)], ids=["one", "all"])
def test_the_command_runs_its_stages_and_keeps_their_findings(pytestconfig, tmp_path, stages):
    arguments = f"ARGS={' '.join(stages)} --out {tmp_path} --seconds 850"
    command = ["make", "gpu-check", "DEVICE=cpu", f"PYTHON={sys.executable}", arguments]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    results = json.loads((tmp_path / "results.json").read_text())
    for stage, result in zip(stages, results, strict=True):
        assert f"{stage}: passed" in done.stdout
        assert expected_findings(stage) <= {finding["name"] for finding in result["findings"]}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return tmp_path_factory.mktemp("stages")


@pytest.mark.timeout(method="thread")  # a stage sets alarms of its own
@pytest.mark.parametrize("stage", [name for name in SHARES if name != "tests"])
def test_a_stage_passes_in_this_process_which_has_paid_for_the_imports(checkpoints, monkeypatch, stage):
    for cases, one in [(models, "hybrid"), (quantized, "int4 experts and an FP8 cache")]:  # each case is a server
        if cases.__name__.endswith(stage):
            monkeypatch.setattr(cases, "CASES", {one: cases.CASES[one]})
    check = Check(stage, f"benchmarks.gpu.stages.{stage}", "cpu", str(checkpoints), time.monotonic() + PATIENCE)
    try:
        importlib.import_module(check.module).run(check)
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

    assert [finding for finding in check.findings() if finding.verdict == "failed"] == []
    assert expected_findings(stage) <= {finding.name for finding in check.findings()}
