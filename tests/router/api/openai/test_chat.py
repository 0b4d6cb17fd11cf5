import asyncio
import json
import re

import openai
import pydantic
import pytest
from msgspec import convert
from msgspec.structs import replace
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from router.generate.chat_prompt import Chat, ChatPrompt
from router.generate.conversation import Message
from router.generate.text_model import TextModel
from tests.router.api import cards
from tests.router.api.gateway import saying
from tests.router.api.wire import send

HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<°C>", "parameters": CITY}}]


def call(city: str, key: str = "arguments") -> str:
    return json.dumps({"name": "weather", key: {"city": city}})


def test_a_reply_may_fill_the_context(server):
    reply = ChatCompletion.model_validate(
        send(server, "/v1/chat/completions", {"model": "org/smol", "messages": HI}).json
    )
    assert (reply.choices[0].message.role, reply.choices[0].message.content) == ("assistant", "Hello there, world")
    assert server.arrival().work.max_tokens == 512 - reply.usage.prompt_tokens


def test_guidellm_gets_running_usage_and_no_chunk_before_the_first_token(server):
    body = {
        "model": "org/smol",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "max_completion_tokens": 3,
        "stop": None,
        "ignore_eos": True,
    }
    chunks = [ChatCompletionChunk.model_validate(event) for event in send(server, "/v1/chat/completions", body).events]
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 3]
    assert (chunks[0].choices[0].delta.role, chunks[0].choices[0].delta.content) == ("assistant", "Hello")


def test_the_async_client_streams_several_choices(server):
    async def texts():
        found = ["", ""]
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            async for chunk in await client.chat.completions.create(model="hermes", messages=HI, n=2, stream=True):
                found[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        return found

    assert asyncio.run(texts()) == ["Hello there, world"] * 2


def test_logprobs_carry_the_bytes_of_split_characters(client, gateway):
    gateway.script = saying("🦜")
    reply = client.chat.completions.create(model="org/smol", messages=HI, logprobs=True, top_logprobs=2)
    entries = reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "🦜<|im_end|>"
    assert [top.logprob for top in entries[0].top_logprobs] == [-0.5, -9999.0]


def test_parse_gets_a_model_after_the_reasoning(client, gateway):
    class Place(pydantic.BaseModel):
        city: str

    gateway.script = saying('<think>\nNorth.\n</think>\n\n{"city": "Oslo"}')
    reply = client.chat.completions.parse(
        model="hermes", messages=HI, response_format=Place, extra_body={"ignore_eos": True}
    )
    message = reply.choices[0].message
    assert (message.parsed, message.reasoning_content, message.reasoning) == (Place(city="Oslo"), "North.", "North.")
    assert gateway.requests[0].work.stop_tokens == [cards.EOS]


@pytest.mark.parametrize(
    ("variables", "output", "reasoning", "content"),
    [
        ({"prefill_thought": True}, "Hm.</think>Yes", "Hm.", "Yes"),
        ({"enable_thinking": False}, "<think>Yes", None, "<think>Yes"),
        ({}, "<think>Hm, and", "Hm, and", None),
    ],
)
def test_the_prompt_decides_where_reasoning_starts(server, variables, output, reasoning, content):
    server.gateway.script = saying(output)
    body = {"model": "hermes", "messages": HI, "chat_template_kwargs": variables}
    message = send(server, "/v1/chat/completions", body).json["choices"][0]["message"]
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)


@pytest.mark.parametrize(
    ("model", "output", "content"),
    [
        ("hermes", f"Wait.\n<tool_call>\n{call('Oslo')}\n</tool_call>\n<tool_call>{call('Rome')}</tool_call>", "Wait."),
        ("llama", f"{call('Oslo', 'parameters')}; {call('Rome', 'parameters')}", None),
    ],
)
def test_tool_calls_come_whole_and_streamed(client, gateway, model, output, content):
    gateway.script = saying(output)
    whole = client.chat.completions.create(model=model, messages=HI, tools=TOOLS)
    with client.chat.completions.stream(model=model, messages=HI, tools=TOOLS) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion()
    assert len(deltas) > 2
    for choice in (whole.choices[0], streamed.choices[0]):
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", content)
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
        assert calls == [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
        assert len({call.id for call in choice.message.tool_calls}) == 2
        assert all(re.fullmatch("[A-Za-z0-9]{9}", call.id) for call in choice.message.tool_calls)
    assert gateway.requests[0].work.sampling.grammar is None


def test_a_model_with_no_tool_format_can_be_made_to_call(client, gateway):
    gateway.script = saying(call("Oslo", "parameters"))
    reply = client.chat.completions.create(model="org/smol", messages=HI, tools=TOOLS, tool_choice="required")
    assert reply.choices[0].message.tool_calls[0].function.arguments == '{"city": "Oslo"}'


def test_with_tool_choice_none_a_call_is_just_text(client, gateway):
    gateway.script = saying(call("Oslo"))
    reply = client.chat.completions.create(model="llama", messages=HI, tools=TOOLS, tool_choice="none")
    assert (reply.choices[0].message.content, reply.choices[0].message.tool_calls) == (call("Oslo"), None)


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(cards.SMOL)


@pytest.mark.parametrize(
    ("model", "template"), [("org/smol", None), ("hermes", cards.HERMES_TEMPLATE)], ids=["smol", "hermes"]
)
@pytest.mark.parametrize("continued", [False, True])
def test_the_prompt_is_the_one_that_transformers_renders(server, reference, model, template, continued):
    def conversation(system, question, arguments):
        calls = [{"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}]
        return [
            {"role": system, "content": "Be <brief> & né"},
            {"role": "user", "content": "skip"},
            {"role": "user", "content": question},
            {"role": "assistant", "content": "", "tool_calls": calls},
            {"role": "tool", "content": "Cold", "tool_call_id": "1"},
            {"role": "assistant", "content": "It is"},
        ]

    parts = [{"type": "text", "text": "Weather"}, {"type": "text", "text": "now?"}]
    options = {"tools": TOOLS, "continue_final_message": continued, "add_generation_prompt": not continued}
    body = {"model": model, "messages": conversation("developer", parts, '{"city": "Tromsø"}'), "tool_choice": "none"}
    send(server, "/v1/chat/completions", body | options | {"chat_template_kwargs": {"enable_thinking": False}})
    expected = reference.apply_chat_template(
        conversation("system", "Weather\nnow?", {"city": "Tromsø"}),
        chat_template=template,
        tokenize=False,
        enable_thinking=False,
        **options,
    )
    request = server.arrival()
    assert request.work.prompt == cards.ids(expected, request.model.card)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].image_url"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0]"),
        ({"messages": [*HI, {"role": "system", "content": "late"}]}, "messages"),
        ({"model": "embedder"}, "messages"),
        ({"model": "org/smol", "tools": TOOLS}, "tools"),
        ({"model": "org/smol", "reasoning_effort": "high"}, "reasoning_effort"),
        ({"tools": [{"type": "custom"}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        *(({name: True}, name) for name in ("no_stop_trim", "return_prompt_text", "return_token_offsets")),
        ({"logprob_token_ids": [1]}, "logprob_token_ids"),
        ({"repetition_detection": {"min_count": 2}}, "repetition_detection"),
        ({"spaces_between_special_tokens": False}, "spaces_between_special_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_a_bad_field_is_named(server, fields, param):
    reply = send(server, "/v1/chat/completions", {"model": "hermes", "messages": HI, **fields})
    assert (reply.status, reply.error["param"]) == (400, param)


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_a_stream_adds_up_to_the_whole_reply(server, tools):
    server.gateway.script = saying('<think>\nIs 1 < 2?\n\nIt "is".\n</think>\n\nYes, 1 <  2 🦜\n\nand so on. ')
    body = {"model": "hermes", "messages": HI, "tools": tools}
    message = send(server, "/v1/chat/completions", body).json["choices"][0]["message"]
    deltas = [
        event["choices"][0]["delta"] for event in send(server, "/v1/chat/completions", body | {"stream": True}).events
    ]
    for key, text in (("reasoning", 'Is 1 < 2?\n\nIt "is".'), ("content", "Yes, 1 <  2 🦜\n\nand so on. ")):
        assert "".join(delta.get(key, "") for delta in deltas) == message[key] == text


def prompt_after(server, model, calls, results):
    """Takes the id and arguments of each call, and the id and content of each result."""
    made = [{"id": id, "function": {"name": "weather", "arguments": arguments}} for id, arguments in calls]
    answers = [{"role": "tool", "tool_call_id": id, "content": content} for id, content in results]
    body = {"model": model, "messages": [*HI, {"role": "assistant", "tool_calls": made}, *answers]}
    tokens = send(server, "/tokenize", body).json["tokens"]
    return send(server, "/detokenize", {"model": model, "tokens": tokens}).json["prompt"]


@pytest.mark.parametrize(
    ("ids", "results"), [("ab", [("b", "Hot"), ("a", "Cold")]), ([None] * 2, [(None, "Cold"), (None, "Hot")])]
)
def test_llama_gets_each_call_in_its_own_turn_before_its_result(server, ids, results):
    prompt = prompt_after(server, "llama", zip(ids, ['{"city": "Oslo"}', '{"city": "Rome"}'], strict=True), results)
    words = re.findall("assistant|Oslo|Rome|Cold|Hot", prompt)
    assert words == ["assistant", "Oslo", "Cold", "assistant", "Rome", "Hot", "assistant"]


def test_past_arguments_that_are_not_json_reach_the_template_as_text(server):
    assert '"arguments": "{oops"' in prompt_after(server, "hermes", [("a", "{oops")], [("a", "Cold")])


@pytest.mark.parametrize(
    ("model", "output"),
    [
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": {"city": "Os'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": "Oslo"}</tool_call>'),
        ("llama", '{"name": "weather", "parameters": {"city": Oslo}}'),
    ],
)
def test_a_call_whose_arguments_are_not_json_is_content_in_a_whole_reply(client, gateway, model, output):
    gateway.script = saying(output)
    choice = client.chat.completions.create(model=model, messages=HI, tools=TOOLS).choices[0]
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", output, None)


@pytest.mark.parametrize(("asked", "reason"), [([], None), ([cards.EOS], cards.EOS)])
def test_stop_reason_names_only_a_token_that_the_client_gave(server, asked, reason):
    reply = send(server, "/v1/chat/completions", {"model": "org/smol", "messages": HI, "stop_token_ids": asked})
    assert (reply.json["choices"][0]["finish_reason"], reply.json["choices"][0]["stop_reason"]) == ("stop", reason)


def reply_to(server, output, **fields):
    server.gateway.script = saying(output)
    reply = send(server, "/v1/chat/completions", {"model": "hermes", "messages": HI, **fields})
    message = reply.json["choices"][0]["message"]
    return message.get("reasoning"), message["content"], [each["function"] for each in message.get("tool_calls", ())]


def test_a_stop_string_applies_to_the_answer_alone(server):
    output = "<think>So, Answer: 7</think>Seven.Answer: again"
    assert reply_to(server, output, stop=["Answer:"]) == ("So, Answer: 7", "Seven.", [])


def test_a_whole_call_counts_though_the_reasoning_is_never_closed(server):
    made = [{"name": "weather", "arguments": '{"city": "Oslo"}'}]
    assert reply_to(server, f"<think>Look.\n<tool_call>{call('Oslo')}</tool_call>", tools=TOOLS) == (
        "Look.",
        None,
        made,
    )


@pytest.mark.parametrize(
    ("start", "reasoning", "content"),
    [("<think>First,", " add.", "Seven."), ("<think>Hm.</think>First,", None, " add.</think>Seven.")],
)
def test_a_continued_message_goes_on_reasoning_until_the_tag_closes(server, start, reasoning, content):
    fields = {"messages": [*HI, {"role": "assistant", "content": start}], "continue_final_message": True}
    assert reply_to(server, " add.</think>Seven.", **fields) == (reasoning, content, [])


@pytest.mark.parametrize("printed", ["message.content", "message.content | trim"])
def test_a_continued_message_that_ends_in_a_space_is_rendered_as_transformers_does(reference, printed):
    template = "{% for message in messages %}[{{ " + printed + " }}]{% endfor %}"
    messages = [*HI, {"role": "assistant", "content": "It is "}]
    chat = Chat(messages=convert(messages, list[Message]), continue_final_message=True)
    assert ChatPrompt(TextModel(replace(cards.sentencepiece(), chat_template=template)), chat).text == (
        reference.apply_chat_template(messages, chat_template=template, tokenize=False, continue_final_message=True)
    )
