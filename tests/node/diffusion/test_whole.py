import pytest

from adapter.roles import Role
from node.settings import StartupError
from tests.node.diffusion.pipelines import difference, reference
from tests.node.diffusion.ranks import mixed, runner, work


def test_a_pipeline_without_a_family_runs_whole_on_a_mixed_rank(checkpoint):
    folder = checkpoint("pixart")
    ranks, works = mixed(folder), [work(steps=2), work(steps=2, seed=2, negative_prompt="dark", guidance_scale=2.0)]
    ranks.runners[Role.DENOISE].warm_up()
    for picture, each in zip(ranks.draw(works), works, strict=True):
        assert difference(picture, reference(folder, each)) <= 2


def test_a_whole_pipelines_card_comes_from_its_call_and_configs(checkpoint):
    card = mixed(checkpoint("pixart")).runners[Role.DENOISE].card
    assert (card.width, card.height, card.steps, card.size_multiple) == (256, 256, 20, 16)
    assert card.options == ["negative_prompt", "guidance_scale"]


def test_other_roles_are_told_to_use_mixed(checkpoint):
    with pytest.raises(StartupError, match=r"PixArtSigmaPipeline.*mixed=1"):
        runner(checkpoint("pixart"), Role.DENOISE)
