"""Real caches of every kind, through host memory and files into a rank of the other page order."""

from contextlib import closing

import numpy as np
import pytest
import torch

from adapter.handoff import Cells
from node.handoff.pages import Buffers, DevicePages
from node.handoff.transports.in_process import InProcess
from tests.census.verdict import LONG, save_small
from tests.fake_gpu import fake_gpu
from tests.node.text.driver import own_logits
from tests.node.text.speculation.heads import Eagle, save_target
from tests.node.tiers.ranks import Rank


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("qwen3_next", {}), ("gemma2", {}), ("deepseek_v3", {}), ("mamba2", {}), ("llama", {"kv_cache_dtype": "fp8"})],
)
def test_files_give_a_new_rank_the_same_tokens(tmp_path, model_type, settings):
    save_small(model := tmp_path / "model", model_type)
    settings |= {"model_impl": "transformers", "max_model_len": 256, "speculate": "off"}
    with closing(Rank(model, tmp_path, **settings)) as first:
        tokens, cached = first.generate(LONG)
        assert cached == 0
    with closing(Rank(model, tmp_path, kernels="torch", **settings)) as second:
        assert second.generate(LONG) == (tokens, 112)


def test_a_heads_cache_comes_back_with_its_blocks_and_a_rank_with_no_head_reads_them_too(tmp_path):
    model = save_target(target := tmp_path / "model", "llama", num_hidden_layers=8)
    Eagle(head := tmp_path / "head", model, "authors")

    def guesses_from(rank):
        """What the head keeps for the prompt's first block."""
        cache = rank.scheduler.replicas.pools[0].prefix_cache
        (block,) = (block for block in cache.evictable if block.end == 16)
        return rank.loaded.runner.proposer.annex.rows[block.pages[0]].clone()

    with closing(Rank(target, tmp_path, head, draft_model="head")) as first:
        tokens, _ = first.generate(LONG)
        assert tokens == own_logits(model, LONG + tokens[:-1])[len(LONG) - 1 :].argmax(1).tolist()
    with closing(Rank(target, tmp_path, head, draft_model="head")) as second:
        assert second.generate(LONG) == (tokens, 112)
        assert guesses_from(second).any()
        assert guesses_from(second).equal(guesses_from(first))
    with closing(Rank(target, tmp_path, speculate="off")) as third:
        assert third.generate(LONG) == (tokens, 112)


def test_a_gpus_blocks_are_saved_and_loaded_on_the_side_stream_in_a_few_operations(monkeypatch):
    own, host = Cells((0, 2), (1, 2)), Buffers(np.zeros((3, 4096), np.uint8), Cells((0, 2), (0, 2)))
    with fake_gpu() as gpu:
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        monkeypatch.setattr(DevicePages, "_pinned", lambda pages, *shape: torch.empty(shape, dtype=torch.uint8))
        pages = DevicePages(torch.empty(8, 2048, dtype=torch.uint8, device="cuda"), own)
        gpu.launches.clear()
        InProcess(pages).fill(host, [5, 1, 7], own, b"")
        torch.cuda.stream.assert_called_once_with(torch.cuda.Stream.return_value)
        assert gpu.launches == ["_to_copy", "index", "copy_"]  # the pages' numbers go up first
        gpu.launches.clear()
        with pages.receiving([2, 3, 4], own):
            pass
        assert (torch.cuda.stream.call_count, len(gpu.launches)) == (2, 3)
    # A fake tensor comes down as ones.
    assert host.rows.reshape(3, 2, 2, -1).mean(axis=(0, 1, 3)).tolist() == [0, 1]
