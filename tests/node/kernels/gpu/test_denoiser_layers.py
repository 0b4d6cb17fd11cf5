import pytest
import torch

from node.diffusion.packing.layers import ActiveLora, PackedLinear, Product
from node.linear.lora.targets import Module
from node.linear.packer import Packer
from node.settings import LoraSettings
from node.weights.lora.weights import Update
from node.weights.quantized import dense
from tests.node.kernels.gpu.devices import VARIANTS, assert_close, triton_kernels


@pytest.mark.parametrize(("device", "dtype"), VARIANTS[1:])
def test_a_denoisers_quantized_layer_adds_the_active_adapters_update(device, dtype):
    torch.manual_seed(0)
    packer, active = Packer(triton_kernels(device, dtype), "int8", LoraSettings(slots=2)), ActiveLora()
    weight, x = packer.rounded(torch.randn(48, 64) / 8), torch.randn(2, 9, 64).to(dtype)
    matrix = packer.adaptable(packer.layer(weight), Module("to_q", 48, 64))
    packer.lora_targets[0].write(1, update := Update(torch.randn(4, 64) / 8, torch.randn(48, 4), 0.5))
    layer = PackedLinear(Product(packer.kernels, matrix, active), dtype).to(device)
    for active.slot, added in ((1, update.scale * update.b @ update.a), (None, 0)):
        assert_close(layer(x.to(device)), x.float() @ (dense(weight) + added).T, dtype)
