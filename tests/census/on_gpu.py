"""What can be learned without a GPU of how a family fares on one."""

from pathlib import Path
from unittest import mock

import torch

from node.kernels.reference.backend import ReferenceKernels
from node.settings import ModelSettings, StartupError
from node.text.models.model import Model, load_model
from tests.census.verdict import SETTINGS
from tests.node.text.driver import load_runner


def load_in_16_bits(folder: Path) -> Model:
    """On the CPU, but with a GPU's bfloat16 activations. As it loads, it checks itself against transformers."""
    kernels = ReferenceKernels(torch.device("cpu"), torch.bfloat16)
    kernels.activation_dtype = torch.bfloat16
    with mock.patch("node.text.models.transformers.model.choose_kernels", return_value=kernels):
        return load_model(folder, ModelSettings(**SETTINGS, dtype="bfloat16"), "cpu")


def gets_graphs(folder: Path) -> bool:
    from tests.fake_gpu import fake_gpu

    settings = ModelSettings(
        **SETTINGS | {"max_batch_tokens": 16}, dtype="bfloat16", max_batch=1, kv_blocks=8, speculate="off"
    )
    with fake_gpu() as gpu:
        try:
            load_runner(folder, settings, "cuda:0", 2**34)
        except StartupError:  # a shape that depends on values rules out graphs, and can't be faked
            if not gpu.values_needed:
                raise
    return bool(gpu.graphs)
