import pytest
from openai.types import Completion

from adapter.work import Sampling
from router.request import Outcome
from tests.router.api import cards
from tests.router.api.gateway import saying
from tests.router.api.wire import send

MODEL = "org/smol"


def complete(client, prompt="Say hi", model=MODEL, **fields):
    return client.completions.create(model=model, prompt=prompt, extra_body=fields)


def test_a_reply_has_text_usage_and_route(client, gateway):
    raw = client.completions.with_raw_response.create(model=MODEL, prompt="Say hi")
    reply = Completion.model_validate_json(raw.text)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Hello there, world", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(cards.ids("Say hi")), 5)
    assert reply.usage.prompt_tokens_details.cached_tokens == 1
    assert raw.headers["x-baton-route"] == "prefill=prefill-0,decode=decode-0"
    assert gateway.requests[0].work.max_tokens == 16


def test_each_token_is_a_chunk_and_usage_comes_last(server):
    body = {"model": MODEL, "prompt": "a", "max_tokens": 3, "stream": True, "stream_options": {"include_usage": True}}
    reply = send(server, "/v1/completions", body)
    *chunks, last = reply.events
    assert [(c["choices"][0]["text"], c["choices"][0]["finish_reason"], c["usage"]) for c in chunks] == [
        ("Hello", None, None),
        (" there", None, None),
        (",", "length", None),
    ]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)
    assert reply.body.endswith(b"data: [DONE]\n\n") and b"event:" not in reply.body


def test_sampling_fields_reach_the_ranks(client, gateway):
    same = {"temperature": 0.5, "top_p": 0.9, "min_p": 0.1, "min_tokens": 2, "seed": 7}
    same |= {"presence_penalty": 1.0, "frequency_penalty": -1.0, "repetition_penalty": 1.1}
    others = {"ignore_eos": True, "stop_token_ids": [9], "cache_salt": "tenant", "priority": -3}
    complete(client, top_k=-1, logit_bias={"5": -100}, **same, **others)
    (request,) = gateway.requests
    assert request.work.sampling == Sampling(top_k=0, logit_bias={5: -100.0}, **same)
    assert (request.work.stop_tokens, request.work.cache_salt, request.priority) == ([9], "tenant", -3)


def test_the_card_gives_the_defaults_and_null_is_absent(client, gateway):
    complete(client, model="hermes", temperature=None, stop=None, n=None, stream=None, unheard_of=1)
    complete(client, model="hermes", temperature=0)
    first, second = (request.work.sampling for request in gateway.requests)
    assert (first.temperature, first.top_k, second.temperature) == (0.6, 20, 0)
    assert first.seed != second.seed


def test_choices_go_prompt_by_prompt_with_successive_seeds(client, gateway):
    reply = complete(client, [[5, 6], [7]], n=2, seed=-1)
    asked = [(request.work.prompt, request.work.sampling.seed) for request in gateway.requests]
    assert asked == [([5, 6], 2**64 - 1), ([5, 6], 0), ([7], 2**64 - 1), ([7], 0)]
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 20)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "finish"),
    [
        ({"stop": "ere, w"}, "Hello th", "stop"),
        ({"stop": ["ere, w"], "include_stop_str_in_output": True}, "Hello there, w", "stop"),
        ({"stop": ["there, x", "worlds", ""]}, "Hello there, world", "stop"),
        ({"stop": "there, w", "max_tokens": 3}, "Hello there,", "length"),
        ({"stop": ",", "max_tokens": 3}, "Hello there", "stop"),
        ({"stop": "l", "min_tokens": 2}, "Hello there, wor", "stop"),
        ({"stop_token_ids": [28]}, "Hello there", "stop"),
        ({"ignore_eos": True, "skip_special_tokens": False}, "Hello there, world<|im_end|>", "length"),
        ({"echo": True, "max_tokens": 1}, "Say hiHello", "length"),
        ({"echo": True, "max_tokens": 0}, "Say hi", "length"),
    ],
)
def test_text_ends_where_asked(server, stream, fields, text, finish):
    reply = send(server, "/v1/completions", {"model": MODEL, "prompt": "Say hi", "stream": stream, **fields})
    choices = [event["choices"][0] for event in (reply.events if stream else [reply.json])]
    assert "".join(choice["text"] for choice in choices) == text
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + [finish]


def test_a_stop_string_frees_the_ranks(client, server):
    reply = complete(client, stop="there")
    assert server.closed()[1] is Outcome.STOP
    assert (reply.usage.completion_tokens, reply.choices[0].stop_reason) == (2, "there")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_harnesses_expect(server, stream, max_tokens):
    body = {"model": MODEL, "prompt": cards.ids("one two three"), "echo": True, "logprobs": 1}
    reply = send(server, "/v1/completions", body | {"max_tokens": max_tokens, "stream": stream})
    parts = [event["choices"][0]["logprobs"] for event in (reply.events if stream else [reply.json])]
    joined = {key: [value for part in parts for value in part[key]] for key in parts[0]}
    count = 3 + max_tokens
    assert joined == {
        "tokens": ["one", " two", " three", "Hello"][:count],
        "token_logprobs": [None, -0.5, -0.5, -0.5][:count],
        "top_logprobs": [None, {" two": -0.5}, {" three": -0.5}, {"Hello": -0.5}][:count],
        "text_offset": [0, 3, 7, 13][:count],
    }


def test_token_ids_are_all_returned_even_those_without_text(client, gateway):
    gateway.script = saying("🦜")
    chunks = list(
        client.completions.create(model=MODEL, prompt=[5], stream=True, extra_body={"return_token_ids": True})
    )
    assert [id for chunk in chunks for id in chunk.choices[0].token_ids] == [*cards.ids("🦜"), cards.EOS]
    assert "".join(chunk.choices[0].text for chunk in chunks) == "🦜"
    assert chunks[0].choices[0].prompt_token_ids == [5]


def test_a_sentencepiece_word_keeps_its_space_after_a_prompt_but_not_in_a_message(client, gateway):
    gateway.script = saying("a b")
    assert complete(client, "b", model="pieces").choices[0].text == " a b"
    reply = client.chat.completions.create(model="pieces", messages=[{"role": "user", "content": "b"}])
    assert reply.choices[0].message.content == "a b"
    assert [request.work.prompt.count(1) for request in gateway.requests] == [1, 1]  # one BOS each


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [49152]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": ["a"] * 2049}, "prompt"),
        ({"prompt": ["a"] * 17, "n": 128}, "n"),
        ({"n": 129}, "n"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_completion_tokens": 512}, "max_completion_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"seed": 2**70}, "seed"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"stop": ["a" * 1025]}, "stop[0]"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"stream_options": {"include_usage": 3}}, "stream_options.include_usage"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 4}, "best_of"),
        ({"model": "painter"}, "model"),
        ({"model": "embedder"}, "model"),
        ({"model": None}, "model"),
    ],
)
def test_a_bad_field_is_named(server, fields, param):
    reply = send(server, "/v1/completions", {"model": MODEL, "prompt": "a", **fields})
    assert (reply.status, reply.error["param"], server.gateway.requests) == (400, param, [])
    assert param in reply.error["message"]


def test_a_long_prompt_is_refused_with_both_numbers(server):
    error = send(server, "/v1/completions", {"model": MODEL, "prompt": " tree" * 600}).error
    assert error["code"] == "context_length_exceeded"
    assert "600" in error["message"] and "512" in error["message"]


def test_a_huge_prompt_is_refused_without_tokenizing_all_of_it(server):
    error = send(server, "/v1/completions", {"model": MODEL, "prompt": " tree" * 2_000_000}).error
    assert int(error["message"].split("at least ")[1].split()[0]) < 30_000
