import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from adapter.results import Token
from router.request import End, Outcome, Refusal
from tests.router.api import cards
from tests.router.api.gateway import saying
from tests.router.api.responses.calls import call
from tests.router.api.wire import send

PATH = "/v1/messages"
HI = {"role": "user", "content": "Hi"}
BODY = {"model": "hermes", "max_tokens": 100, "messages": [HI]}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "thinking": {"type": "adaptive"}}
EVERYTHING = "<think>Hm, rain?</think>Let me look." + call("weather", '{"city": "Zürich"}')


@pytest.fixture(scope="module")
def claude(shared_server):
    with anthropic.Anthropic(base_url=shared_server.url, api_key="none", max_retries=0) as client:
        yield client.messages


def test_thinking_text_and_calls_become_blocks_whole_and_streamed(server, gateway, claude):
    gateway.script = saying(EVERYTHING)
    with claude.stream(**BODY, **TOOLS) as stream:
        streamed = stream.get_final_message()
    for message in Message.model_validate(send(server, PATH, BODY | TOOLS).json), streamed:
        thinking, text, use = message.content
        assert (thinking.thinking, text.text, use.name, use.input) == (
            "Hm, rain?",
            "Let me look.",
            "weather",
            {"city": "Zürich"},
        )
        assert thinking.signature and message.stop_reason == "tool_use"
        usage = message.usage
        assert (usage.input_tokens + 1, usage.cache_read_input_tokens) == (len(gateway.requests[0].work.prompt), 1)
        assert usage.output_tokens == len(cards.ids(EVERYTHING, cards.hermes())) + 1
    assert claude.count_tokens(model="hermes", messages=[HI], **TOOLS).input_tokens == usage.input_tokens + 1
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(send(server, PATH, BODY | TOOLS | {"stream": True}).events)


def test_a_calls_numbers_are_sent_as_the_model_wrote_them(server, gateway):
    gateway.script = saying(call("weather", '{"far": 1e999, "many": 123456789012345678901234567890}'))
    [use] = send(server, PATH, BODY | TOOLS).json["content"]
    assert use["input"] == {"far": float("inf"), "many": 123456789012345678901234567890}


def test_a_conversation_gives_the_prompt_that_chat_completions_give(server, gateway):
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1f3a;"}, {"type": "text", "text": "Be kind."}]
    answer = [
        {"type": "thinking", "thinking": "Hm", "signature": "any"},
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [{"type": "text", "text": "Rain"}]}
    more = {"type": "text", "text": "And?", "cache_control": {"type": "ephemeral"}}
    messages = [HI, {"role": "assistant", "content": answer}, {"role": "user", "content": [result, more]}]
    send(server, PATH + "?beta=true", BODY | TOOLS | {"system": system, "messages": messages})

    calls = [{"id": "toolu_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]
    messages = [
        {"role": "system", "content": "Be kind."},
        HI,
        {"role": "assistant", "reasoning": "Hm", "tool_calls": calls},
        {"role": "tool", "name": "weather", "tool_call_id": "toolu_1", "content": "Rain"},
        {"role": "user", "content": "And?"},
    ]
    tool = {"type": "function", "function": {"name": "weather", "description": "", "parameters": SCHEMA}}
    send(server, "/v1/chat/completions", BODY | {"messages": messages, "tools": [tool]})
    assert gateway.requests[0].work.prompt == gateway.requests[1].work.prompt


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "Hello there, world", "end_turn", None),
        ({"max_tokens": 2}, "Hello there", "max_tokens", None),
        ({"stop_sequences": [", w"]}, "Hello there", "stop_sequence", ", w"),
    ],
)
def test_it_says_why_it_stopped(server, claude, fields, text, reason, sequence):
    message = claude.create(**BODY | fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, sequence)


def test_a_limit_beyond_the_context_is_cut_to_it(server, gateway):
    gateway.script = saying(" a" * 600)
    message = send(server, PATH, BODY | {"max_tokens": 32_000}).json
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert len(gateway.requests[0].work.prompt) + message["usage"]["output_tokens"] == 512


def test_a_last_message_of_the_assistant_is_continued(server, gateway, claude):
    claude.create(**BODY | {"messages": [HI, {"role": "assistant", "content": "The answer is"}]})
    assert gateway.requests[0].work.prompt[-3:] == cards.ids("The answer is")


def test_thinking_is_off_unless_asked_for_and_keeps_to_its_budget(server, gateway, claude):
    claude.create(**BODY)
    claude.create(**BODY, thinking={"type": "enabled", "budget_tokens": 20})
    off, on = (request.work for request in gateway.requests)
    assert cards.ids("</think>", cards.hermes())[0] in set(off.prompt) - set(on.prompt)
    assert on.sampling.thinking_budget and not off.sampling.thinking_budget

    gateway.script = saying("Hm</think>Seven")
    variables = {"chat_template_kwargs": {"enable_thinking": True, "prefill_thought": True}}
    assert send(server, PATH, BODY | variables).json["content"] == [{"type": "text", "text": "Seven"}]


def test_a_schema_and_a_choice_of_tool_constrain_the_output(server, gateway, claude):
    class City(BaseModel):
        name: str

    gateway.script = saying('{"name": "Oslo"}')
    assert claude.parse(**BODY, output_format=City).parsed_output == City(name="Oslo")
    gateway.script = saying(call("weather", "{}"))
    for choice in {"type": "any"}, {"type": "tool", "name": "weather"}:
        assert claude.create(**BODY, **TOOLS, tool_choice=choice).content[0].input == {}
    assert all(request.work.sampling.grammar for request in gateway.requests)


def blocks(*content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": None}, "`messages` is required"),
        (blocks(), "`messages`"),
        ({"max_tokens": "many"}, "`max_tokens`"),
        (blocks({"type": "text"}), "`messages[0].content[0].text`"),
        (blocks({"type": "image", "source": {}}), "`messages[0].content[0].source.type`"),
        (blocks({"type": "audio"}), "`messages[0].content[0].type`"),
        (blocks({"type": "image", "source": {"type": "base64"}}), "`messages[0].content[0].source` is a picture, and"),
        (blocks({"type": "tool_result", "tool_use_id": "a"}), "`messages[0].content[0].tool_use_id`"),
        (blocks({"type": "text", "text": "a " * 600}), "prompt is too long: `messages`"),
        ({"tools": [{"name": "a"}]}, "`tools[0].input_schema`"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "`tools`"),
        (TOOLS | {"tool_choice": {"type": "tool"}}, "`tool_choice.name`"),
    ],
)
def test_a_bad_body_is_a_400_in_anthropics_shape_that_names_the_field(server, fields, words):
    reply = send(server, PATH, BODY | fields)
    error = ErrorResponse.model_validate(reply.json).error
    assert (reply.status, error.type) == (400, "invalid_request_error") and words in error.message


def test_other_errors_have_anthropics_shape_too(server, gateway, claude):
    gateway.script = lambda request: [Token(*cards.ids("Hello")), End(Outcome.FAILED, "It broke.")]
    with pytest.raises(anthropic.APIStatusError, match="It broke"), claude.stream(**BODY) as stream:
        stream.until_done()
    gateway.refusal = Refusal(Outcome.OVERLOADED, "Full.")
    for path, fields, kind in (
        (PATH, {}, "rate_limit_error"),
        (PATH, {"model": "claude"}, "not_found_error"),
        ("/v1" + PATH, {}, "not_found_error"),
    ):
        assert ErrorResponse.model_validate(send(server, path, BODY | fields).json).error.type == kind


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/v1/chat/completion", "The nearest is /v1/chat/completions,"),
        ("/v1/response", "The nearest is /v1/responses,"),
        ("/chat/completions", "base URL ends in /v1"),
        ("/v1/v1/messages", "a /v1 too many"),
    ],
)
def test_an_unknown_path_names_the_route_that_was_meant(server, path, hint):
    reply = send(server, path, BODY)
    assert reply.status == 404 and hint in reply.json["error"]["message"]
