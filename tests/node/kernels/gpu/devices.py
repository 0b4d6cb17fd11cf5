"""One test body serves twice: in Triton's interpreter, and on a GPU."""

import sys

import pytest
import torch

if sys.platform != "linux":
    pytest.skip("Triton is for Linux", allow_module_level=True)

from node.kernels.gpu.backend import TritonKernels

# The interpreter's bfloat16 arithmetic is wrong, so only a GPU checks that.
VARIANTS = [
    pytest.param(torch.device(device), getattr(torch, dtype), marks=mark, id=f"{device}-{dtype}")
    for device, mark, dtypes in [
        ("cpu", pytest.mark.interpreted, ["float32", "float16"]),
        ("cuda", pytest.mark.gpu, ["float32", "float16", "bfloat16"]),
    ]
    for dtype in dtypes
]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def triton_kernels(device, dtype, processors=3):
    return TritonKernels(torch.device(device), dtype, processors)


def assert_close(got, expected, dtype):
    torch.testing.assert_close(got.cpu(), expected.cpu(), atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
