import pytest
import torch

from node.kernels.cpu.library import Level
from node.kernels.interface import Norm
from node.kernels.reference.backend import ReferenceKernels
from tests.node.kernels.backends import VARIANTS, native_kernels

EXACT = ReferenceKernels(torch.device("cpu"), torch.float32)


def run(kernels, x, weight, bias=None, *, gated=False, norm=None, add=False):
    """The output, in a wider tensor of ones that shows any write beyond it."""
    matrix = kernels.pack(weight, bias, gated=gated)
    out = torch.ones(len(x) + 1, matrix.outputs + 3)
    kernels.linear(x, matrix, out[:-1, :-3], norm=norm, add=add)
    return out


@pytest.mark.parametrize(("level", "dtype"), VARIANTS)
@pytest.mark.parametrize(("outputs", "inputs"), [(2, 1), (64, 32), (74, 45)])
@pytest.mark.parametrize("fused", [False, True])
def test_linear_equals_the_reference_for_every_row_count(level, dtype, outputs, inputs, fused):
    kernels = native_kernels(level, dtype)
    weight = (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
    bias = torch.randn(outputs).to(dtype) if fused else None
    options = {"gated": True, "norm": Norm(torch.rand(inputs), 1e-3), "add": True} if fused else {}
    tolerance = 3e-2 if level == Level.AVX512_BF16 else 1e-5
    for tokens in [*range(14), 25]:
        x = torch.randn(tokens, inputs + 2)[:, :inputs]
        got, expected = (run(k, x, weight, bias, **options) for k in (kernels, EXACT))
        torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("level", "dtype"), VARIANTS)
def test_a_token_has_the_same_bits_alone_and_in_any_batch_on_any_threads(level, dtype):
    kernels = native_kernels(level, dtype)
    x, weight, norm = torch.randn(200, 1400), torch.randn(70, 1400), Norm(torch.rand(1400), 1e-5)
    torch.set_num_threads(3)
    together = run(kernels, x, weight, gated=True, norm=norm)
    torch.set_num_threads(1)
    for part in (slice(0, 1), slice(95, 102), slice(198, 200)):
        assert torch.equal(run(kernels, x[part], weight, gated=True, norm=norm)[:-1], together[part])


@pytest.mark.parametrize(("level", "dtype"), VARIANTS)
def test_the_gate_is_right_at_extremes(level, dtype):
    x = torch.tensor([[-3e4], [-96.0], [-20.0], [-0.5], [0.0], [20.0], [96.0], [3e4]]).bfloat16().float()
    got, expected = (run(k, x, torch.ones(2, 1), gated=True) for k in (native_kernels(level, dtype), EXACT))
    torch.testing.assert_close(got, expected, atol=1e-20, rtol=1e-6)


@pytest.mark.parametrize(("level", "dtype"), VARIANTS)
def test_embeddings_come_back_from_a_packed_matrix(level, dtype):
    kernels, weight, out = native_kernels(level, dtype), torch.randn(75, 37).to(dtype), torch.empty(75, 37)
    tokens = torch.randperm(75).tolist()
    kernels.embed(kernels.pack(weight), tokens, out)
    assert torch.equal(out, weight[tokens].float())


@pytest.mark.parametrize("level", [Level.AVX2, Level.AVX512])
def test_normalize_equals_the_reference(level):
    x, norm, got, expected = torch.randn(5, 43), Norm(torch.rand(43), 0.1), torch.empty(5, 43), torch.empty(5, 43)
    native_kernels(level, torch.float32).normalize(x, norm, got)
    EXACT.normalize(x, norm, expected)
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(("level", "dtype"), VARIANTS)
def test_a_tensor_of_any_shape_gets_the_bits_that_its_rows_would(level, dtype):
    kernels, norm = native_kernels(level, dtype), Norm(torch.rand(45), 0.1)
    matrix = kernels.pack(torch.randn(74, 45), torch.randn(74), gated=True)
    for x in (torch.randn(45), torch.randn(1, 3, 2, 50)[..., :45], torch.randn(2, 45, 7).mT, torch.randn(0, 45)):
        rows = x.reshape(-1, 45).contiguous()
        kernels.linear(rows, matrix, product := torch.empty(len(rows), 37))
        kernels.normalize(rows, norm, normalized := torch.empty_like(rows))
        assert torch.equal(kernels.product(x, matrix), product.view(*x.shape[:-1], 37))
        assert torch.equal(kernels.normalized(x, norm), normalized.view(x.shape))
    for bad in (torch.randn(2, 44), torch.randn(2, 45).half()):
        with pytest.raises(ValueError, match="not float32 rows of 45"):
            kernels.product(bad, matrix)


def test_arguments_that_would_reach_outside_a_tensor_are_refused():
    kernels = native_kernels(Level.AVX2, torch.float32)
    matrix, x, out = kernels.pack(torch.randn(8, 4)), torch.randn(2, 4), torch.empty(2, 8)
    for bad_x, bad_out in [(x, out[:1]), (x[:, :3], out), (x.half(), out), (torch.randn(4, 2).T, out)]:
        with pytest.raises(ValueError, match="need float32"):
            kernels.linear(bad_x, matrix, bad_out)
    with pytest.raises(ValueError, match=r"float32 \[4\]"):
        kernels.linear(x, matrix, out, norm=Norm(torch.ones(3), 1e-5))
    for tokens in ([0, 8], [-1, 0]):
        with pytest.raises(IndexError, match="there are 8"):
            kernels.embed(matrix, tokens, x)


def run_grouped(kernels, x, groups, weight, bias=None, *, gated=False):
    stack = kernels.pack(weight, bias, gated=gated)
    out = torch.ones(groups.numel() + 1, stack.outputs + 3)
    kernels.grouped_linear(x, stack, groups, out[:-1, :-3])
    return out


@pytest.mark.parametrize("count", [1, 4])
def test_the_reference_gives_each_choice_its_own_matrix_or_zeros(count):
    x, groups = torch.randn(9, 5), torch.randint(-1, count + 1, (9, 3))
    weight, bias = torch.randn(count, 14, 5), torch.randn(count, 14)
    gate, up = (torch.einsum("tcoi,ti->tco", weight[groups % count], x) + bias[groups % count]).chunk(2, dim=2)
    expected = gate * gate.sigmoid() * up * (groups == groups % count)[..., None]
    torch.testing.assert_close(
        run_grouped(EXACT, x, groups, weight, bias, gated=True)[:-1, :-3], expected.flatten(0, 1)
    )


@pytest.mark.parametrize(("level", "dtype"), VARIANTS)
@pytest.mark.parametrize(("count", "outputs", "inputs"), [(1, 64, 32), (6, 74, 45)])
@pytest.mark.parametrize("fused", [False, True])
def test_grouped_linear_equals_the_reference(level, dtype, count, outputs, inputs, fused):
    kernels, weight = native_kernels(level, dtype), (torch.randn(count, outputs, inputs) * inputs**-0.5).to(dtype)
    bias = torch.randn(count, outputs) if fused else None
    # The stack lacks three of these groups, and no row takes its groups 2 and 5.
    choices = torch.tensor([-1, 6, 2**32, 0, 0, 0, 1, 3, 4])
    for groups in [*(choices[torch.randint(9, (tokens, 3))] for tokens in (0, 1, 30)), choices[None, :3]]:
        x = torch.randn(len(groups), inputs + 2).bfloat16().float()[:, :inputs]
        got, expected = (run_grouped(k, x, groups, weight, bias, gated=fused) for k in (kernels, EXACT))
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(("level", "dtype"), VARIANTS)
def test_a_grouped_row_has_the_bits_of_its_matrix_alone_on_any_threads(level, dtype):
    kernels, x, weight = native_kernels(level, dtype), torch.randn(150, 1400), torch.randn(3, 36, 1400)
    groups = torch.stack([torch.ones(150, dtype=torch.int64), torch.arange(150) % 3], dim=1)  # 1 takes several slabs
    torch.set_num_threads(3)
    together = run_grouped(kernels, x, groups, weight, gated=True)
    torch.set_num_threads(1)
    for row in (0, 1, 149, 297, 298, 299):
        alone = run(kernels, x[None, row // 2], weight[groups.flatten()[row]], gated=True)
        assert torch.equal(alone[0], together[row])
