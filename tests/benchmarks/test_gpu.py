import subprocess
import sys


def test_gpu_check_runs_to_its_table_at_toy_size(pytestconfig):
    command = ["make", "gpu-check", "DEVICE=cpu", f"PYTHON={sys.executable}"]
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert "Log-probabilities differ from transformers' by at most 0.0" in printed
    assert "\n| 3 | 16 | " in printed
