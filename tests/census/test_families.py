"""The part of the census that every test run repeats, and what else must hold for the deployed families."""

import re
from itertools import accumulate

import pytest
import torch

from adapter.work import Sampling, TextWork
from node.cache.layout import Cache, KvShape
from node.cache.scratch import Scratch
from node.kernels.batch import Batch
from node.settings import ModelSettings, StartupError
from node.text.models.model import load_model
from tests.census.on_gpu import load_in_16_bits
from tests.census.verdict import DEPLOYED, LONG, MULTIMODAL, PROMPTS, SETTINGS, STEP_TOKENS, judge, save_small
from tests.node.text.checkpoints import edit_config, edit_tensors
from tests.node.text.driver import make_runner, own_logits
from tests.node.text.loop import serve, watch

# No code names these: short convolutions, Mamba, Mamba-2 beside attention, and Kimi's delta rule beside a latent cache.
OTHERS = ["lfm2", "jamba", "mamba2", "falcon_h1", "kimi_linear", "mimo_v2_flash", "ergo"]
OTHERS += ["minimax_m3_vl_text"]  # its config has the sizes of sparse attention, which none of its layers uses


@pytest.fixture(scope="module", params=DEPLOYED)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_small(folder, request.param)


def all_logits(model, chunk, beside=()):
    """Of `LONG`, fed in chunks, each behind a row of other tokens."""
    own = Scratch(model.cache_layout, len(LONG))
    other = Scratch(model.cache_layout, len(beside), own.end)
    cache, pieces = Cache(model.cache_layout, other.end), []
    cache.pages.fill_(255)  # NaN in every dtype
    for start in range(0, len(LONG), chunk):
        rows = [(list(beside), 0, other), (LONG[start : start + chunk], start, own)][not beside :]
        states = [pages.states(at, at + len(tokens)) for tokens, at, pages in rows]
        batch = Batch(((tokens, at, *pages.tables) for tokens, at, pages in rows), states)
        pieces.append(model.logits(model.forward(batch, cache, range(len(beside), len(batch)))))
    return torch.cat(pieces)


@pytest.mark.parametrize("model_type", DEPLOYED + MULTIMODAL + OTHERS)
def test_a_family_gives_transformers_greedy_tokens(tmp_path, model_type):
    assert judge(model_type, tmp_path)[0] == "equal"


def test_the_census_calls_a_wrong_model_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr("node.text.models.transformers.stand_ins.KvShape", lambda h, d, _, latent: KvShape(h, d))
    assert judge("gemma2", tmp_path).outcome == "wrong"  # it has lost its window, which the start-up check is within


@pytest.mark.parametrize("kernels", ["auto", "torch", "a GPU's types"])
def test_bfloat16_is_about_as_close_to_float32_as_transformers_own(saved, kernels):
    folder, model = saved
    rounded = type(model).from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")
    theirs, exact = own_logits(rounded, LONG).float(), own_logits(rounded.float(), LONG)
    if kernels in ("auto", "torch"):
        loaded = load_model(folder, ModelSettings(**SETTINGS, dtype="bfloat16", kernels=kernels), "cpu")
    else:
        loaded = load_in_16_bits(folder)
    ours = all_logits(loaded, 48)
    # Medians, since rounding sends the odd token to another expert.
    errors = [(logits - exact).norm(dim=1).median() for logits in (ours, theirs)]
    # With 16-bit activations it rounds as often as transformers, so the ratio is 1 give or take a third by the seed.
    assert errors[0] <= (1.25 if kernels in ("auto", "torch") else 1.5) * errors[1]


def test_a_tokens_logits_are_the_same_bits_in_any_batch(saved):
    model = load_model(saved[0], ModelSettings(**SETTINGS), "cpu")
    whole = all_logits(model, len(LONG))
    assert torch.equal(all_logits(model, 1), whole)
    assert torch.equal(all_logits(model, 23, beside=[9, 8, 7]), whole)


def test_overlap_scheduling_changes_no_token(saved):
    works = [TextWork(prompt, 40, sampling=Sampling(1.0, seed=seed)) for seed, prompt in enumerate(PROMPTS)]
    runner = make_runner(saved[0], **SETTINGS)
    expected = [answer.ids for answer in serve(runner, *works, step_tokens=STEP_TOKENS)]
    runner._on_device = True  # as on a GPU, where a step's tokens stay for the next
    trace = watch(runner)
    assert [answer.ids for answer in serve(runner, *works, step_tokens=STEP_TOKENS)] == expected
    assert sum(depth == 2 for depth in accumulate(1 if event == "(" else -1 for event in trace)) > 30


def test_weights_keep_their_16_bits(saved):
    folder = saved[0]
    sizes = (
        load_model(folder, ModelSettings(**SETTINGS, dtype=d), "cpu").weight_bytes for d in ("bfloat16", "float32")
    )
    assert next(sizes) < 0.65 * next(sizes)


def test_a_familys_own_kind_of_linear_layer_is_packed_too(tmp_path):
    test_weights_keep_their_16_bits((tmp_path, save_small(tmp_path, "falcon")))


def drop_tensors(folder, pattern):
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if re.search(pattern, name)])


def assert_loads_as(model, folder):
    loaded = load_model(folder, ModelSettings(**SETTINGS), "cpu")
    torch.testing.assert_close(all_logits(loaded, 48), own_logits(model, LONG), atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "glm4_moe"])
def test_the_layer_for_multi_token_prediction_is_skipped(tmp_path, model_type):
    model = save_small(tmp_path, model_type)
    name = f"model.layers.{model.config.num_hidden_layers}.eh_proj.weight"
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: torch.zeros(4, 8)}))
    edit_config(tmp_path, num_nextn_predict_layers=1)
    assert_loads_as(model, tmp_path)


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4", "mistral3"])
def test_a_multimodal_checkpoint_needs_only_its_text_weights(tmp_path, model_type):
    model = save_small(tmp_path, model_type)
    drop_tensors(tmp_path, "vis[iu]|multi_modal|audio")
    assert_loads_as(model, tmp_path)
    drop_tensors(tmp_path, r"layers\.0\.mlp\.down_proj")
    with pytest.raises(StartupError, match=r"missing, such as .*layers\.0\.mlp\.down_proj"):
        assert_loads_as(model, tmp_path)
