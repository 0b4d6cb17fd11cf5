import pytest
import torch

from node.kernels.reference.backend import ReferenceKernels
from tests.node.kernels.gpu.devices import VARIANTS, assert_close, triton_kernels
from tests.node.kernels.recurrent_layers import LAYERS, Sequences

FLOAT32 = [variant for variant in VARIANTS if variant.values[1] == torch.float32]  # as every state is
# (sequence, start, *stops), and whether the first stop overwrites the state at the start.
STEPS = [([(0, 0, 1, 4)], False), ([(1, 0, 1), (0, 1, 2, 3)], True), ([(0, 4, 5)], False)]


@pytest.mark.parametrize(("device", "dtype"), FLOAT32)
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_outputs_and_states_equal_the_reference(device, dtype, layer):
    sequences, results = Sequences(layer, [7, 1], device), []
    for kernels in (triton_kernels(device, dtype), ReferenceKernels(device, dtype)):
        sequences.clear()
        outputs = [part for rows, in_place in STEPS for part in sequences.step(kernels, rows, in_place=in_place)]
        states = [sequences.cache.read(block).transpose(0, 1).flatten(1) for block in sequences.blocks.values()]
        results.append(torch.cat([*outputs, torch.cat(states)[:, : layer.width].cpu()]))
    assert_close(*results, dtype)
