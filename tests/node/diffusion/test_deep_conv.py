import pytest
import torch
from torch import nn

from node.diffusion import deep_conv
from node.diffusion.deep_conv import DeepConv, use_deep_convs
from tests.node.diffusion.pipelines import difference, reference
from tests.node.diffusion.ranks import Ranks, runner, work


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", [(3, 4, 5, 8), (1, 4, 1, 1), (2, 4, 40, 40)])
def test_the_product_equals_the_convolution(stride, shape):
    torch.manual_seed(0)
    conv, inputs = nn.Conv2d(4, 6, 3, stride, padding=1), torch.randn(shape)
    torch.testing.assert_close(DeepConv(conv)(inputs), conv(inputs))


def test_only_large_ordinary_convolutions_are_replaced():
    with torch.device("meta"):
        model = nn.Sequential(
            nn.Conv2d(4, 512, 3, padding=1), nn.Conv2d(512, 512, 3, padding=1), nn.Conv2d(512, 512, 3)
        )
    use_deep_convs(model)
    assert [type(layer) for layer in model] == [nn.Conv2d, DeepConv, nn.Conv2d]


def test_a_unet_with_deep_convs_gives_the_same_image(checkpoint, monkeypatch):
    monkeypatch.setattr(deep_conv, "_LARGE", 0)
    rank = runner(checkpoint("sd1"))
    assert isinstance(rank.pipeline.family.denoiser.conv_in, DeepConv)
    assert difference(Ranks(rank, rank, rank).draw([work()])[0], reference(checkpoint("sd1"), work())) <= 2
