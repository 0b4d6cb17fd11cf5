"""One test body serves twice: in Triton's interpreter, and on a GPU."""

import sys

import pytest
import torch

if sys.platform != "linux":
    pytest.skip("Triton is for Linux", allow_module_level=True)

from node.kernels.gpu.backend import TritonKernels
from node.kernels.gpu.launch import Gpu
from tests.node.kernels.gpu.interpreter import speed_up_interpreter

speed_up_interpreter()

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


def triton_kernels(device, dtype, processors=1, capability=80):
    device = torch.device(device)
    return TritonKernels(device, dtype, Gpu(capability, processors, 2**16) if device.type == "cpu" else Gpu.of(device))


def assert_close(got, expected, dtype):
    torch.testing.assert_close(
        got.cpu().float(), expected.cpu().float(), atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype]
    )
