import re
import subprocess
import sys


def test_gpu_check_runs_to_its_table_at_toy_size(pytestconfig):
    command = ["make", "gpu-check", "DEVICE=cpu", f"PYTHON={sys.executable}"]
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    difference = re.search(r"Log-probabilities differ from transformers' by at most (\d+\.\d+)", printed)[1]
    assert float(difference) < 0.05  # bfloat16 gives about 0.013, and a layer that is left out more than 1
    assert "\n| 3 | 16 | " in printed
