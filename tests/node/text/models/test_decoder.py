"""Baton's own decoder against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from node.cache.layout import Cache
from node.kernels.batch import Batch
from node.kernels.cpu.library import Level
from node.settings import ModelSettings
from node.text.models import decoder as decoder_module
from node.text.models.decoder import Decoder
from tests.node.kernels.backends import installed_library, native_kernels
from tests.node.text.checkpoints import FAMILIES, make_checkpoint, smollm_folder

PROMPTS = [torch.randint(3, 259, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (90, 41, 5)]
TABLES = [[9, 2, 11, 4, 0, 7], [5, 1, 8], [3]]
QUESTION = "Explain in three sentences why the sky is blue, and then name two other things that scatter light."


def stale_cache(decoder):
    cache = Cache(decoder.cache_layout, 12)
    cache.pages.fill_(255)  # NaN in every dtype
    return cache


def logits_in_steps(decoder, chunks, prompts=PROMPTS):
    """Feed the prompts together, each in chunks of its own size, and give the logits of all their tokens."""
    cache, outputs = stale_cache(decoder), [[] for _ in prompts]
    for step in range(max(map(len, prompts))):
        rows = {i: step * chunk for i, chunk in enumerate(chunks) if step * chunk < len(prompts[i])}
        if rows:
            batch = Batch((prompts[i][start : start + chunks[i]], start, TABLES[i]) for i, start in rows.items())
            logits = decoder.logits(decoder.forward(batch, cache, range(len(batch))))
            for i, span in zip(rows, batch.spans, strict=True):
                outputs[i].append(logits[span.first : span.first + span.length])
    return torch.cat([part for parts in outputs for part in parts])


@torch.inference_mode()
def reference_logits(folder, dtype=torch.float32, prompts=PROMPTS):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return torch.cat([model(torch.tensor([prompt])).logits[0].float() for prompt in prompts])


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_each_family_matches_transformers_in_float32(folder, kernels):
    decoder = Decoder(folder, ModelSettings(kernels=kernels, max_batch_tokens=8))
    torch.testing.assert_close(logits_in_steps(decoder, [23, 7, 1]), reference_logits(folder), atol=1e-4, rtol=0)


def test_native_logits_have_the_same_bits_however_tokens_are_batched(folder):
    installed_library()
    decoder = Decoder(folder, ModelSettings())
    assert torch.equal(logits_in_steps(decoder, [90, 41, 5]), logits_in_steps(decoder, [1, 17, 2]))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@torch.inference_mode()
def test_decode_gives_the_bits_of_forward_and_logits_as_the_batch_grows_and_shrinks(folder, kernels):
    decoder = Decoder(folder, ModelSettings(kernels=kernels))
    caches, starts = [stale_cache(decoder) for _ in range(2)], [0, 0, 0]
    for rows in (1, 1, 2, 3, 1, 2, 3):
        batch = Batch(([PROMPTS[i][starts[i]]], starts[i], TABLES[i]) for i in range(rows))
        expected = decoder.logits(decoder.forward(batch, caches[0], range(rows)))
        assert torch.equal(decoder.decode(batch, caches[1]), expected)
        starts = [start + (i < rows) for i, start in enumerate(starts)]


@pytest.mark.parametrize("wanted", [[], [130], [89, 3, 135, 3], [0] * 140])
def test_any_choice_of_tokens_may_be_wanted_and_the_cache_is_the_same(folder, wanted):
    decoder = Decoder(folder, ModelSettings())
    batch, caches = Batch(zip(PROMPTS, [0, 0, 0], TABLES, strict=True)), [stale_cache(decoder) for _ in range(2)]
    everything = decoder.forward(batch, caches[0], range(len(batch)))
    torch.testing.assert_close(decoder.forward(batch, caches[1], wanted), everything[wanted])
    assert torch.equal(caches[0].pages, caches[1].pages)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_long_sequence_stays_right_as_tables_and_buffers_grow(tmp_path, kernels):
    make_checkpoint(tmp_path, "qwen2", max_position_embeddings=4096)
    decoder = Decoder(tmp_path, ModelSettings(kernels=kernels, block_size=32, max_batch_tokens=100))
    prompt, cache, start, logits = PROMPTS[0] * 25, Cache(decoder.cache_layout, 71), 0, []
    for count in (100, 700, 100, 100, 100, 1050, 100):
        batch = Batch([(prompt[start : start + count], start, range(70, -1, -1))])
        logits.append(decoder.logits(decoder.forward(batch, cache, range(count))))
        start += count
    torch.testing.assert_close(torch.cat(logits), reference_logits(tmp_path, prompts=[prompt]), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def question():
    tokenizer = AutoTokenizer.from_pretrained(smollm_folder())
    return tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True).input_ids


def test_greedy_float32_text_equals_transformers_on_published_weights(question):
    model = AutoModelForCausalLM.from_pretrained(smollm_folder(), dtype=torch.float32)
    expected = model.generate(torch.tensor([question]), max_new_tokens=24, do_sample=False)[0].tolist()

    decoder = Decoder(smollm_folder(), ModelSettings(dtype="float32"))
    cache, tokens, cached = stale_cache(decoder), list(question), 0
    while len(tokens) < len(expected):
        batch, cached = Batch([(tokens[cached:], cached, TABLES[0])]), len(tokens)
        tokens.append(decoder.logits(decoder.forward(batch, cache, batch.last_tokens)).argmax().item())
    assert tokens == expected


@pytest.fixture(scope="module")
def exact_and_rounded(question):
    return [reference_logits(smollm_folder(), dtype, [question]) for dtype in (torch.float32, torch.bfloat16)]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_bfloat16_logits_are_as_close_to_float32_as_transformers_own(kernels, question, exact_and_rounded):
    exact, theirs = exact_and_rounded
    decoder = Decoder(smollm_folder(), ModelSettings(kernels=kernels))
    ours = logits_in_steps(decoder, [32], [question])
    assert decoder.dtype == torch.bfloat16
    assert (ours - exact).square().mean() <= (theirs - exact).square().mean()


def test_bfloat16_dot_products_are_as_close_to_float32_as_transformers(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path, dtype=torch.bfloat16)
    kernels = native_kernels(Level.AVX512_BF16, torch.bfloat16)
    monkeypatch.setattr(decoder_module, "choose_kernels", lambda *_: kernels)
    ours = logits_in_steps(Decoder(folder, ModelSettings()), [23, 7, 1])
    exact, theirs = reference_logits(folder), reference_logits(folder, torch.bfloat16)
    assert (ours - exact).square().mean() <= (theirs - exact).square().mean()
