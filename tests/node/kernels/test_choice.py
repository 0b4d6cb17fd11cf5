import importlib.util
import sys

import pytest
import torch

from node.kernels import choice
from node.kernels.choice import choose_kernels
from node.kernels.cpu.library import Level
from node.settings import StartupError
from tests.node.kernels.backends import installed_library


def pretend(monkeypatch, level):
    library = installed_library()
    library.level = level
    monkeypatch.setattr(choice, "Library", lambda: library)


@pytest.mark.parametrize(
    ("cpu", "asked", "dtype", "chosen"),
    [
        (Level.AVX512_BF16, "auto", torch.bfloat16, "avx512_bf16"),
        (Level.AVX512_BF16, "avx512", torch.float32, "avx512"),
        (Level.AVX512_BF16, "avx2", torch.bfloat16, "avx2"),
        (Level.AVX512, "auto", torch.bfloat16, "avx512"),
        (Level.AVX2, "auto", torch.float16, "avx2"),
        (Level.AVX2, "torch", torch.float32, "torch (asked for)"),
        (Level.NONE, "auto", torch.float32, "torch (this CPU lacks AVX2)"),
    ],
)
def test_the_best_kernels_that_the_cpu_and_the_flag_allow_are_chosen(monkeypatch, cpu, asked, dtype, chosen):
    pretend(monkeypatch, cpu)
    assert str(choose_kernels(asked, "cpu", dtype)) == chosen


def test_kernels_that_the_cpu_cannot_run_are_refused(monkeypatch):
    pretend(monkeypatch, Level.AVX2)
    with pytest.raises(StartupError, match="lacks AVX512"):
        choose_kernels("avx512", "cpu", torch.float32)


def test_without_the_library_the_reference_kernels_run_and_say_why(monkeypatch):
    installed_library()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "install a C compiler" in choose_kernels("auto", "cpu", torch.float32).reason


def test_a_gpu_without_triton_gets_the_reference_kernels_and_says_why(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert str(choose_kernels("auto", "cuda:0", torch.bfloat16)).startswith("torch (Triton is not installed")


@pytest.mark.interpreted
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_a_gpu_on_which_triton_fails_gets_the_reference_kernels_and_says_why():
    kernels = choose_kernels("auto", "cuda:0", torch.bfloat16)
    assert str(kernels) == "torch (Triton does not work here: TRITON_INTERPRET is set)"
