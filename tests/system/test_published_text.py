"""Published checkpoints in float32, across a real handoff, against transformers."""

from functools import cache

import numpy as np
import pydantic
import pytest
import torch
import transformers

from tests.node.text.checkpoints import SMOLLM, smollm_folder
from tests.processes import route_of, serve
from tests.system.calls import stream, together

SPLIT = ("--ranks", "prefill=1,decode=1", "--split", "always", "--dtype", "float32", "--kv-blocks", 128)
CHUNK = 96
STORY = " ".join(f"On day {day} the keeper lit the lamp and counted {day * 7 % 23} ships." for day in range(1, 17))
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Water boils at", STORY[:200]]


@cache
def reference(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


@cache
def generate(prompt, name=SMOLLM):
    model, tokenizer = reference(name)
    inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=12, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return output[0, inputs.input_ids.shape[1] :].tolist()


def greedy(server, prompt, **extras):
    extras = {"ignore_eos": False, "return_token_ids": True} | extras
    create = server.client().completions.with_raw_response.create
    raw = create(model="model", prompt=prompt, max_tokens=12, temperature=0, extra_body=extras)
    route, reply = route_of(raw.headers), raw.parse()
    assert route["prefill"] != route["decode"]
    return reply.choices[0].token_ids, reply.usage


@pytest.fixture(scope="module")
def servers():
    flags = (*SPLIT, "--served-model-name", "model", "--max-batch-tokens", CHUNK)
    with serve(smollm_folder(), *flags) as shm, serve(smollm_folder(), *flags, "--transport", "tcp") as tcp:
        yield {"shm": shm.started(), "tcp": tcp.started()}
    reference.cache_clear()


@pytest.fixture
def server(servers, transport):
    yield servers[transport]
    servers[transport].until_idle()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
class TestOverEachTransport:
    def test_a_prompt_alone_gives_the_tokens_of_transformers(self, server, transport):
        assert greedy(server, PROMPTS[0], cache_salt="alone")[0] == generate(PROMPTS[0])
        assert list(server.ranks(role="decode")[0]["payload"]["transports"].values()) == [transport]
        assert server.metric("baton_handoff_bytes_total", transport=transport) > 0

    def test_each_prompt_of_a_batch_gives_the_tokens_of_transformers(self, server):
        def rows_beyond_the_first():
            total, steps = (server.metric(f"baton_rank_batch_size_{part}", role="decode") for part in ("sum", "count"))
            return total - steps

        before, extras = rows_beyond_the_first(), {"return_token_ids": True}
        create = server.client().completions.create
        reply = create(model="model", prompt=PROMPTS, max_tokens=12, temperature=0, extra_body=extras)
        assert [choice.token_ids for choice in reply.choices] == [generate(prompt) for prompt in PROMPTS]
        assert rows_beyond_the_first() > before

    def test_a_chunked_prompt_is_computed_once_and_a_prefix_hit_changes_nothing(self, server):
        before = server.metric("baton_rank_prefill_tokens_total", role="prefill")
        tokens, usage = greedy(server, STORY, cache_salt="long")
        assert usage.prompt_tokens > 2 * CHUNK
        assert (tokens, usage.prompt_tokens_details.cached_tokens) == (generate(STORY), 0)
        assert server.metric("baton_rank_prefill_tokens_total", role="prefill") - before == usage.prompt_tokens

        prompts = [STORY, STORY + " Then a storm"]
        replies = together(lambda prompt: greedy(server, prompt, cache_salt="long"), prompts)
        for prompt, (tokens, again) in zip(prompts, replies, strict=True):
            assert tokens == generate(prompt)
            assert usage.prompt_tokens - 16 <= again.prompt_tokens_details.cached_tokens <= usage.prompt_tokens
        assert server.metric("baton_rank_decode_tokens_total", role="decode") > 0
        assert server.metric("baton_rank_prefill_tokens_total", role="decode") == 0


@pytest.mark.parametrize("transport", ["shm"])
class TestAcrossTheHandoff:
    def test_every_token_of_the_prompt_and_the_output_has_the_logprob_of_transformers(self, server):
        model, tokenizer = reference(SMOLLM)
        create = server.client().completions.create
        (choice,) = create(model="model", prompt=PROMPTS[0], max_tokens=6, temperature=0, echo=True, logprobs=2).choices
        tokens = torch.tensor([tokenizer.encode(PROMPTS[0]) + generate(PROMPTS[0])[:6]])
        with torch.inference_mode():
            expected = model(tokens).logits[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0]
        assert choice.text == tokenizer.decode(tokens[0])
        assert choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)

    def test_each_of_n_choices_is_what_its_own_seed_gives(self, server):
        options = {"model": "model", "max_tokens": 6, "temperature": 1.0}
        extras = {"ignore_eos": True, "return_token_ids": True}
        reply = server.client().completions.create(prompt="A", n=3, seed=5, logprobs=1, extra_body=extras, **options)
        alone = together(lambda seed: stream(server, "A", seed=seed, **options), (5, 6, 7))
        assert [(choice.token_ids, choice.text) for choice in reply.choices] == alone
        assert [len(choice.logprobs.token_logprobs) for choice in reply.choices] == [6, 6, 6]

    def test_an_output_that_ends_with_its_first_token_leaves_no_handoff_waiting(self, server):
        first, options = generate(PROMPTS[0])[:1], {"model": "model", "temperature": 0}
        assert stream(server, PROMPTS[0], max_tokens=1, **options)[0] == first
        assert stream(server, PROMPTS[0], stop_token_ids=first, **options)[0] == first

    def test_an_embedding_is_the_last_hidden_state(self, server):
        model, tokenizer = reference(SMOLLM)
        reply = server.client().embeddings.create(model="model", input=PROMPTS[:2])
        for prompt, item in zip(PROMPTS[:2], reply.data, strict=True):
            with torch.inference_mode():
                hidden = model.model(**tokenizer(prompt, return_tensors="pt")).last_hidden_state[0, -1]
            np.testing.assert_allclose(item.embedding, hidden / hidden.norm(), atol=1e-4)

    def test_parse_fills_a_pydantic_model(self, server):
        class Verdict(pydantic.BaseModel):
            wet: bool
            cold: bool

        messages = [{"role": "user", "content": "Describe ice as JSON."}]
        parse = server.client().chat.completions.parse
        reply = parse(model="model", messages=messages, response_format=Verdict, temperature=0, max_tokens=60)
        assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_gpt2_crosses_a_handoff_on_the_layers_of_transformers():
    name = "openai-community/gpt2"
    with serve(name, *SPLIT, "--served-model-name", "model", "--max-batch-tokens", 32) as server:
        server.started().expect("transformers' definition")
        replies = together(lambda prompt: greedy(server, prompt), PROMPTS)
        assert [tokens for tokens, _ in replies] == [generate(prompt, name) for prompt in PROMPTS]
        assert server.metric("baton_rank_prefill_tokens_total", role="decode") == 0
    reference.cache_clear()
