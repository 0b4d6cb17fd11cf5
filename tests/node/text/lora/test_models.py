"""Rows with different adapters share a batch, and each gets what peft computes for it alone."""

import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Kind

from node.cache.layout import Cache
from node.cache.scratch import Scratch
from node.kernels.batch import Batch
from node.settings import LoraSettings, ModelSettings
from node.text.lora.library import text_library
from node.text.models.model import load_model
from node.weights.quantized import Method, dense
from node.weights.rounding import quantize
from tests.census.verdict import save_small
from tests.node.text.lora.adapters import KINDS, load_base, make_lora, peft_logits
from tests.node.text.test_fake_gpu import started
from tests.node.text.test_graphs import everywhere, graphed
from tests.node.weights.gguf.files import convert, make_model, write

TOKENS = [7 * index % 250 + 3 for index in range(14)]


def room_for(adapters):
    named = tuple((str(index), str(folder)) for index, folder in enumerate(adapters))
    return LoraSettings(adapters=named, slots=len(adapters), max_rank=21)


def page_in(model, settings, slots=None):
    library = text_library(model, "base", settings)
    for slot, lora in zip(slots or range(settings.slots), library.from_flags, strict=True):
        assert library.pager.page_in(slot, library.weights[lora.digest]) is None
    return model


def adapted(base, adapters, **settings):
    lora = room_for(adapters)
    return page_in(load_model(base, ModelSettings(**{"dtype": "float32"} | settings, lora=lora), "cpu"), lora)


@torch.inference_mode()
def last_logits(model, slots, cache=None):
    """For each slot, of the last three tokens: one ends a prompt, and the others decode."""
    layout, pages = model.cache_layout, []
    for _ in slots:
        pages.append(Scratch(layout, len(TOKENS), pages[-1].end if pages else 0))
    cache, logits = cache or Cache(layout, pages[-1].end), []
    for start, end in ((0, 12), (12, 13), (13, 14)):
        rows = [(TOKENS[start:end], start, *own.tables) for own in pages]
        batch = Batch(rows, [own.states(start, end) for own in pages])
        batch.loras = slots
        logits.append(model.logits(model.forward(batch, cache, batch.last_tokens)).cpu())
    return torch.stack(logits, 1)


@pytest.fixture(scope="module")
def expected(base, adapters):
    logits = torch.stack([peft_logits(base, adapter, TOKENS)[-3:] for adapter in (*adapters, None)])
    assert all((each - logits[-1]).abs().max() > 0.3 for each in logits[:-1])
    return logits


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("impl", ["baton", "transformers"])
def test_a_mixed_batch_gives_pefts_logits(base, adapters, expected, impl, kernels):
    model = adapted(base, adapters, model_impl=impl, kernels=kernels)
    torch.testing.assert_close(last_logits(model, [0, 1, 2, None]), expected, atol=2e-4, rtol=0)
    # The same sizes of step again, so that the decoder replays what it recorded for other adapters.
    torch.testing.assert_close(last_logits(model, [None, 2, 0, 2]), expected[[3, 2, 0, 2]], atol=2e-4, rtol=0)


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantization": "int4", "model_impl": "transformers"}])
def test_a_row_has_the_same_bits_in_any_batch(base, adapters, settings):
    model, slots = adapted(base, adapters, **settings), [2, None, 0, 0, 1, 2]
    assert torch.equal(last_logits(model, slots), torch.cat([last_logits(model, [slot]) for slot in slots]))
    plain = load_model(base, ModelSettings(**{"dtype": "float32"} | settings), "cpu")
    assert torch.equal(last_logits(model, slots)[1], last_logits(plain, [None])[0])


def test_an_adapter_leaves_nothing_in_its_slot_for_the_next(base, adapters, expected):
    model = page_in(adapted(base, adapters), room_for(adapters), slots=[2, 0, 1])
    torch.testing.assert_close(last_logits(model, [2, 0, 1]), expected[:3], atol=2e-4, rtol=0)


def test_on_a_quantized_base_it_gives_pefts_logits_for_the_dequantized_weights(base, adapters):
    def rounded():
        model = load_base(base)
        for weight in (each for each in model.parameters() if each.dim() == 2):
            weight.data = dense(quantize(weight.data, Method.INT8)).float()
        return model

    expected = torch.stack([peft_logits(rounded(), adapter, TOKENS)[-3:] for adapter in adapters])
    got = last_logits(adapted(base, adapters, quantization="int8"), [0, 1, 2])
    torch.testing.assert_close(got, expected, atol=0.15, rtol=0)  # the kernels round activations too


def test_a_gguf_base_takes_an_adapter_of_the_model_that_it_was_made_from(tmp_path):
    """The file has its queries' and keys' rows in another order, and more bits for the values."""
    model = make_model(num_hidden_layers=1)
    path = write(tmp_path / "m.gguf", *convert(model, lambda name: Kind.Q8_0 if "attn_v" in name else Kind.Q4_0))
    adapter = make_lora(tmp_path / "lora", model)
    got = last_logits(adapted(path, [adapter], kernels="torch"), [0])[0]
    torch.testing.assert_close(got, peft_logits(model, adapter, TOKENS)[-3:], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", "all-linear"),  # its weights are transposed
        ("phi3", "all-linear"),  # its projections are fused in the checkpoint
        ("qwen3_5_text", "all-linear"),  # recurrent layers
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("llava", ["q_proj", "down_proj"]),  # the vision tower has a q_proj too
    ],
)
def test_other_families_give_pefts_logits(tmp_path, family, targets):
    auto = transformers.AutoModelForImageTextToText if family == "llava" else transformers.AutoModelForCausalLM
    save_small(base := tmp_path / "base", family)
    adapter = make_lora(tmp_path / "lora", load_base(base, auto), **KINDS["all"] | {"target_modules": targets})
    expected = torch.stack([peft_logits(load_base(base, auto), each, TOKENS)[-3:] for each in (adapter, None)])
    assert (expected[0] - expected[1]).abs().max() > 0.05
    torch.testing.assert_close(last_logits(adapted(base, [adapter]), [0, None]), expected, atol=5e-4, rtol=0)


@everywhere
def test_one_graph_serves_any_mix_of_adapters(folder, tmp_path, device):
    adapters = [make_lora(tmp_path / name, folder, **KINDS[name]) for name in ("few", "patterned")]
    runner = graphed(folder, device, 1, lora=room_for(adapters), dtype="float32", max_batch_tokens=16)
    model = page_in(runner.model, room_for(adapters))
    model._model = type("WithoutForward", (), {"logits": model.logits, "cache_layout": model.cache_layout})
    for slot, adapter in enumerate(adapters):
        expected = peft_logits(folder, adapter, TOKENS)[-3:]
        torch.testing.assert_close(last_logits(model, [slot], runner.cache)[0], expected, atol=2e-3, rtol=0)


@pytest.mark.interpreted
@pytest.mark.parametrize("settings", [{"quantization": "int4"}, {"model_impl": "transformers", "enforce_eager": True}])
def test_a_step_with_adapters_never_waits_for_the_gpu(base, adapters, settings):
    lora = room_for(adapters)
    library = text_library(load_model(base, ModelSettings(lora=lora), "cpu"), "base", lora)
    with started(base, lora=lora, **settings) as (gpu, runner):
        for target in runner.model.lora_targets:
            target.write(0, library.weights[library.from_flags[0].digest][target.module.path])
        pages = Scratch(runner.cache.layout, 16)
        batch = Batch([([5], 3, *pages.tables), ([6], 4, *pages.tables)])
        batch.loras = [None, 0]
        with gpu.never_waiting() as launches:
            runner.model.forward(batch, runner.cache, [0, 1])
        launches = gpu.graphs[0] if "graph" in launches else launches
    assert launches.count("shrink") == launches.count("expand") >= 8
