"""What `beside_torch` promises. It changes torch for the whole process, so the activations run in one of their own."""

import subprocess
import sys

import torch

from node.kernels.cpu import backend
from node.kernels.cpu.library import Level
from tests.node.kernels.backends import installed_library

ACTIVATIONS = """
import torch
from functools import partial
from torch.nn import functional
from node.kernels.cpu.backend import NativeKernels
from node.kernels.cpu.library import Level, Library

functions = torch.sigmoid, functional.silu, functional.softplus, functional.gelu
functions += partial(functional.gelu, approximate="tanh"), partial(functional.softplus, beta=2, threshold=3)
torch.manual_seed(0)
x = (torch.randn(64, 40) * 3)[:, :37]
others = x.bfloat16(), x.double(), x[:0], x[0, 0]
before = [[function(each) for each in (x, *others)] for function in functions]
with torch.inference_mode(), NativeKernels(Library(), Level.AVX2, torch.float32).beside_torch():
    for function, expected in zip(functions, before):
        torch.testing.assert_close([function(each) for each in (x, *others)], expected)
        whole = function(x.contiguous())
        for rows in (1, 3, 64):
            assert torch.equal(torch.cat([function(part) for part in x.split(rows)]), whole), (function, rows)
"""


def test_activations_keep_their_values_and_have_the_same_bits_in_any_batch():
    installed_library()
    result = subprocess.run([sys.executable, "-c", ACTIVATIONS], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_torch_lends_its_threads_to_the_kernels_until_the_outermost_pass_ends(monkeypatch):
    monkeypatch.setattr(backend, "make_batch_invariant", lambda: None)
    library = installed_library()
    kernels = backend.NativeKernels(library, Level.AVX2, torch.float32)
    torch.set_num_threads(3)
    with kernels.beside_torch():
        with kernels.beside_torch():
            assert (torch.get_num_threads(), library.threads) == (1, 3)
        assert (torch.get_num_threads(), library.threads) == (1, 3)
    assert (torch.get_num_threads(), library.threads) == (3, None)
