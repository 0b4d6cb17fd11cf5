import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import node

KERNELS = {
    name
    for path in Path(node.__file__).parent.rglob("*.py")
    for name in re.findall(r"^@triton\.jit.*\ndef ([a-z]\w*)", path.read_text(), re.MULTILINE)
}


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
@pytest.mark.parametrize(
    ("capability", "shared_kib", "model"),
    # sm_80 gets the shared memory of its smaller relatives, such as the A10 and the L4.
    [(80, 99, "float16 256 7"), (90, 227, "bfloat16 128 4"), (100, 227, "bfloat16 64 8")],
)
def test_every_kernel_compiles_during_warm_up_and_never_again(capability, shared_kib, model, tmp_path):
    command = [sys.executable, "-m", "tests.node.kernels.gpu.compile", str(capability), str(shared_kib), *model.split()]
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    binaries = [json.loads(line) for line in subprocess.check_output(command, env=env).splitlines()]
    assert {binary["kernel"] for binary in binaries} == KERNELS - ({"round_token"} if capability < 89 else set())
    assert [binary for binary in binaries if not binary["in_warm_up"]] == []
    assert [binary for binary in binaries if not binary["bytes"] or binary["shared"] > shared_kib * 2**10] == []
