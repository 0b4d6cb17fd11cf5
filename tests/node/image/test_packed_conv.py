import pytest
import torch
from torch import nn

from node.image import packed_conv
from node.image.packed_conv import PackedConv, pack_convolutions
from tests.node.image.pipelines import difference, reference
from tests.node.image.ranks import Ranks, runner, work

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@torch.inference_mode()
def test_large_convolutions_are_packed_and_give_the_same_result():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 512, 3, padding=1), nn.Conv2d(512, 512, 3, stride=2, padding=1))
    inputs = [torch.randn(3, 4, 5, 7), torch.randn(1, 4, 1, 1)]
    expected = [model(each) for each in inputs]
    pack_convolutions(model)
    assert [type(layer) for layer in model] == [nn.Conv2d, PackedConv]
    torch.testing.assert_close([model(each) for each in inputs], expected)


def test_a_packed_unet_draws_the_same_image(checkpoint, monkeypatch):
    monkeypatch.setattr(packed_conv, "_LARGE", 0)
    rank = runner(checkpoint("sd1"))
    assert isinstance(rank.pipeline.family.denoiser.conv_in, PackedConv)
    assert difference(Ranks(rank, rank, rank).draw([work()])[0], reference(checkpoint("sd1"), work())) <= 2


def test_without_the_operators_the_model_stays_as_it_is(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    model = nn.Sequential(nn.Conv2d(512, 512, 3))
    pack_convolutions(model)
    assert type(model[0]) is nn.Conv2d
