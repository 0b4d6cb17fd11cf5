import json
import subprocess
import sys

import pytest

from benchmarks.gpu.stages import quantized
from benchmarks.gpu.stages.models import CASES


@pytest.mark.timeout(900)
def test_every_stage_passes_on_toy_models(pytestconfig, tmp_path):
    command = ["make", "gpu-check", "DEVICE=cpu", f"PYTHON={sys.executable}", f"ARGS=--out {tmp_path} --seconds 850"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    results = json.loads((tmp_path / "results.json").read_text())
    found = {result["stage"]: {finding["name"] for finding in result["findings"]} for result in results}
    tokens = {f"tokens, {kind}" for kind in ("decode", "chunked prefill", "penalties", "timed decode")}
    expected = {
        "tests": {"tests"},
        "serve": {"ready", "decode, batch of 1", "prefill, 1 x 256 tokens", *tokens},
        "handoff": {"handoff", "without a handoff", "kill", "restart", "tokens, through a kill"},
        "models": {f"{case}: {name}" for case in CASES for name in tokens},
        "quantized": {f"{case}: tokens, decode" for case in quantized.CASES} | {"product, int8", "product, fp4"},
        "speculation": {"dense: tokens, verified", "hybrid: tokens, verified with penalties", "hybrid: verified"},
        "lora": {"base: tokens, mixed batch", "rank-40: tokens, mixed batch", "speed"},
        "vision": {"qwen3_vl: tokens, pictures"},
        "image": {"pixels", "speed"},
        "video": {"frames", "resumed", "speed"},
    }
    for stage, names in expected.items():
        assert f"{stage}: passed" in done.stdout
        assert names <= found[stage]
