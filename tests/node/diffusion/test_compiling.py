"""The real torch.compile traces the blocks, and a back end that runs its graphs as they are stands in for Inductor."""

from functools import partial

import pytest
import torch

from adapter.roles import Role
from node.diffusion import compiling
from node.diffusion import runner as runner_module
from node.settings import ModelSettings
from tests.node.diffusion.adapters import ATTENTION, adapted, save_diffusers
from tests.node.diffusion.pipelines import difference, reference
from tests.node.diffusion.ranks import Ranks, runner, work


class Backend:
    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*arguments):
            self.calls += 1
            return graph(*arguments)

        return run


@pytest.fixture
def compiled(checkpoint, monkeypatch):
    def make(name, backend):
        monkeypatch.setattr(runner_module, "backend_for", lambda device, settings: backend)
        rank = runner(checkpoint(name))
        rank.compile()
        return rank

    yield make
    torch.compiler.set_stance("default")
    torch.compiler.reset()


def assert_draws_as_diffusers(rank, folder, works):
    for picture, each in zip(Ranks(rank, rank, rank).draw(works), works, strict=True):
        assert difference(picture, reference(folder, each)) <= 2


@pytest.mark.parametrize(("name", "guided"), [("sd3", {}), ("qwen-image", {"true_cfg_scale": 2.0})])
def test_what_start_up_compiled_serves_every_batch_size_and_prompt(compiled, checkpoint, name, guided):
    rank = compiled(name, backend := Backend())
    assert rank.summary.endswith(", compiled blocks")
    with torch.compiler.set_stance("fail_on_recompile"):  # where a rank would run eagerly
        backend.calls = 0
        alone = work(steps=2, width=64, height=48, guidance_scale=1.0)
        assert_draws_as_diffusers(rank, checkpoint(name), [alone])
        batch = [work("a lighthouse" * seed, steps=3, seed=seed, negative_prompt="dark", **guided) for seed in (1, 2)]
        assert_draws_as_diffusers(rank, checkpoint(name), batch)
    assert backend.calls

    graphs = backend.graphs
    assert_draws_as_diffusers(rank, checkpoint(name), [work(steps=2, width=8, height=8)])  # one token fits no graph
    assert backend.graphs == graphs


def test_a_rank_whose_compiler_fails_says_why_and_serves(compiled, checkpoint):
    def broken(graph, inputs):
        raise RuntimeError("Failed to find C compiler")

    rank = compiled("flux-schnell", broken)
    assert "eager (torch.compile failed:" in rank.summary and "Failed to find C compiler" in rank.summary
    assert_draws_as_diffusers(rank, checkpoint("flux-schnell"), [work(steps=1)])


def test_a_whole_pipeline_is_compiled_only_if_it_names_its_repeated_blocks(compiled, checkpoint, monkeypatch):
    backend = Backend()
    assert "eager (diffusers names no repeated blocks" in compiled("pixart", backend).summary
    monkeypatch.setattr("diffusers.PixArtTransformer2DModel._repeated_blocks", ["BasicTransformerBlock"])
    rank = compiled("pixart", backend)
    backend.calls = 0
    assert_draws_as_diffusers(rank, checkpoint("pixart"), [work(steps=2)])
    assert backend.calls


def test_only_a_gpu_compiles_and_torch_kernels_turn_it_off():
    cases = [("cuda:0", "auto"), ("cuda:0", "torch"), ("cpu", "auto")]
    chosen = [compiling.backend_for(torch.device(device), ModelSettings(kernels=kernels)) for device, kernels in cases]
    assert chosen == ["inductor", None, None]


def test_packed_blocks_share_their_compiled_code_whatever_the_adapter(compiled, checkpoint, tmp_path):
    base = checkpoint("qwen-image")
    file = save_diffusers(tmp_path, base, {"transformer": ATTENTION})
    ranks, each = adapted(base, file), work(steps=2)
    rank, backend = ranks.runners[Role.DENOISE], Backend()
    with torch.inference_mode():
        compiling.compile_blocks(rank.pipeline.denoiser, partial(ranks.draw, [each]), backend)
    assert (backend.graphs, backend.calls) == (1, 4)
    with torch.compiler.set_stance("fail_on_recompile"):
        for ranks.lora, lora in ((None, None), (0, file)):
            assert difference(ranks.draw([each])[0], reference(base, each, lora=lora)) <= 1
