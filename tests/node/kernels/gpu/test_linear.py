import pytest
import torch

from node.kernels.interface import Norm
from node.kernels.reference.backend import ReferenceKernels
from tests.node.kernels.gpu.devices import VARIANTS, assert_close, triton_kernels


@pytest.mark.parametrize(("device", "dtype"), VARIANTS)
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 1100, 7), (1, 72, 70), (3, 72, 1030)])
@pytest.mark.parametrize(
    ("normed", "gated", "biased", "add"), [(0, 0, 0, 0), (1, 0, 1, 0), (0, 0, 0, 1), (1, 1, 0, 0), (0, 1, 1, 1)]
)
def test_a_linear_layer_equals_the_reference(device, dtype, tokens, inputs, outputs, normed, gated, biased, add):
    outputs = min(outputs, 70) if not gated else outputs
    weight = torch.randn(outputs * (1 + gated), inputs) * inputs**-0.5
    bias = torch.randn(len(weight)) if biased else None
    norm = Norm(torch.rand(inputs, device=device), 0.1) if normed else None
    x = torch.randn(tokens, inputs + 3, device=device)[:, 3:]
    outs = torch.randn(tokens, outputs + 2, device=device).repeat(2, 1, 1)
    for kernels, out in zip((triton_kernels(device, dtype), ReferenceKernels(device, dtype)), outs, strict=True):
        kernels.linear(x, kernels.pack(weight, bias, gated=bool(gated)), out[:, 1:-1], norm=norm, add=bool(add))
    assert_close(*outs, dtype)


@pytest.mark.parametrize(("device", "dtype"), VARIANTS)
def test_embedding_and_norm_equal_the_reference(device, dtype):
    table, norm = torch.randn(50, 72), Norm(torch.rand(72, device=device), 0.1)
    hidden, outs = torch.empty(3, 72, device=device), torch.empty(2, 3, 72, device=device)
    for kernels, out in zip((triton_kernels(device, dtype), ReferenceKernels(device, dtype)), outs, strict=True):
        kernels.embed(kernels.pack(table), [49, 0, 7], hidden)
        kernels.normalize(hidden, norm, out)
    assert_close(*outs, torch.float32)


@pytest.mark.parametrize("token", [-1, 50])
def test_a_stray_token_is_refused_before_it_reaches_the_device(token):
    kernels = triton_kernels("cpu", torch.float32)
    with pytest.raises(IndexError, match="there are 50"):
        kernels.embed(kernels.pack(torch.zeros(50, 8)), [token], torch.empty(1, 8))


@pytest.mark.parametrize(("device", "dtype"), VARIANTS)
@pytest.mark.parametrize(("tokens", "count", "fused"), [(1, 5, False), (3, 1, False), (20, 5, True)])
def test_grouped_linear_equals_the_reference(device, dtype, tokens, count, fused):
    weight = torch.randn(count, 70 * (1 + fused), 72) * 72**-0.5
    bias = torch.randn(weight.shape[:2]) if fused else None
    # With 20 tokens, group 0 takes two tiles. The stack lacks groups -1 and 5, and no row takes group 2.
    groups = torch.tensor([[0, [4, -1, 5, 1, 0, 3][token % 6]] for token in range(tokens)], device=device)
    x, outs = torch.randn(tokens, 75, device=device)[:, 3:], torch.ones(2, 2 * tokens, 72, device=device)
    for kernels, out in zip((triton_kernels(device, dtype), ReferenceKernels(device, dtype)), outs, strict=True):
        kernels.grouped_linear(x, kernels.pack(weight, bias, gated=fused), groups, out[:, 1:-1])
    assert_close(*outs, dtype)
