import json
import os
import subprocess
import sys

import pytest

KERNELS = {"store", "attend", "merge", "normalize", "gate", "matvec", "grouped", "convolve", "recur"}
SMALLEST_SHARED_MEMORY = 99 * 2**10  # of any GPU since sm_80


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
@pytest.mark.parametrize("target", ["80 float16 64 7", "90 bfloat16 128 4"])
def test_every_kernel_compiles_during_warm_up_and_never_again(target, tmp_path):
    command = [sys.executable, "-m", "tests.node.kernels.gpu.compile", *target.split()]
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    binaries = [json.loads(line) for line in subprocess.check_output(command, env=env).splitlines()]
    assert {binary["kernel"] for binary in binaries} == KERNELS
    assert [binary for binary in binaries if binary["step"] > 1] == []
    assert all(binary["bytes"] and binary["shared"] <= SMALLEST_SHARED_MEMORY for binary in binaries)
