import pytest
import torch

from node.kernels.cpu.library import Level
from node.kernels.reference.backend import ReferenceKernels
from tests.node.kernels.backends import native_kernels
from tests.node.kernels.recurrent_layers import LAYERS, Sequences

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
LEVELS = [Level.AVX2, Level.AVX512, Level.AVX512_BF16]
LENGTHS = [41, 6]
# (sequence, start, *stops). Some runs are shorter than a convolution's taps, and some longer than a kernel's chunk.
STEPS = [[(0, 0, 1), (1, 0, 2, 4)], [(1, 4, 5), (0, 1, 19, 20, 40)], [(0, 40, 41), (1, 5, 6)]]

pytestmark = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


@pytest.fixture(autouse=True)
def _one_thread():
    """The reference makes thousands of tiny products, and on a busy machine each would wait for torch's threads."""
    torch.set_num_threads(1)


def in_steps(backends, sequences, steps, in_place=False):
    """Every sequence's outputs, from an empty cache, with the back ends taking turns."""
    sequences.clear()
    outputs = [[] for _ in LENGTHS]
    for step, rows in enumerate(steps):
        parts = sequences.step(backends[step % len(backends)], rows, in_place=in_place)
        for row, part in zip(rows, parts, strict=True):
            outputs[row[0]].append(part)
    return torch.cat([part for parts in outputs for part in parts])


@pytest.mark.parametrize("in_place", [False, True])
def test_the_reference_equals_the_plain_formula(layer, in_place):
    sequences = Sequences(layer, LENGTHS)
    expected = torch.cat([sequences.by_definition(0), sequences.by_definition(1)])
    torch.testing.assert_close(in_steps([REFERENCE], sequences, STEPS, in_place), expected)


@pytest.mark.parametrize("level", LEVELS)
def test_native_kernels_equal_the_reference_and_swap_states_with_it(layer, level):
    native, sequences = native_kernels(level, torch.float32), Sequences(layer, LENGTHS)
    expected = in_steps([REFERENCE], sequences, STEPS)
    for backends in ([native], [native, REFERENCE], [REFERENCE, native]):
        torch.testing.assert_close(in_steps(backends, sequences, STEPS, in_place=True), expected)


@pytest.mark.parametrize("level", LEVELS)
def test_a_token_has_the_same_bits_in_any_batch_and_chunk_on_any_threads(layer, level):
    native, sequences = native_kernels(level, torch.float32), Sequences(layer, LENGTHS)
    torch.set_num_threads(3)
    whole = in_steps([native], sequences, [[(0, 0, 41), (1, 0, 6)]])
    assert torch.equal(in_steps([native], sequences, STEPS), whole)
    torch.set_num_threads(1)
    alone = [[(sequence, at, at + 1)] for sequence, length in enumerate(LENGTHS) for at in range(length)]
    assert torch.equal(in_steps([native], sequences, alone, in_place=True), whole)


@pytest.mark.parametrize("level", LEVELS)
def test_a_snapshot_from_the_middle_of_a_row_can_be_resumed_again_and_again(layer, level):
    native, sequences = native_kernels(level, torch.float32), Sequences(layer, LENGTHS)
    (whole,) = sequences.step(native, [(0, 0, 18, 41)])
    for end in (30, 41):
        assert torch.equal(sequences.step(native, [(0, 18, end)])[0], whole[18:end])
