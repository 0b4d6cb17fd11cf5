import json
from contextlib import closing
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseItemList
from pydantic import BaseModel

from adapter.results import Token
from router.request import End, Outcome
from router.settings import StoreSettings
from router.tenants.keyring import Keyring
from tests.processes import until
from tests.router.api import cards
from tests.router.api.gateway import Server, saying
from tests.router.api.responses.calls import WEATHER, call, checked, text_of
from tests.router.api.wire import send, start

PATH = "/v1/responses"
BODY = {"model": "hermes", "input": "Hi"}
EVERYTHING = "<think>Hm, rain?</think>Let me look." + call("weather", '{"city": "Zürich"}')


def chat_prompt(server, messages, **fields):
    send(server, "/v1/chat/completions", {"model": "hermes", "messages": messages, **fields})
    return server.gateway.requests[-1].work.prompt


def test_reasoning_text_and_calls_become_items(server, gateway):
    gateway.script = saying(EVERYTHING)
    response = Response.model_validate(send(server, PATH, BODY | {"tools": [WEATHER], "metadata": {"a": "b"}}).json)
    reasoning, message, function = response.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Hm, rain?", "Let me look.")
    assert (function.name, json.loads(function.arguments)) == ("weather", {"city": "Zürich"})
    assert (response.status, response.metadata, response.tools[0].name) == ("completed", {"a": "b"}, "weather")
    usage = response.usage
    assert usage.input_tokens == len(gateway.requests[0].work.prompt) and usage.input_tokens_details.cached_tokens == 1
    assert usage.output_tokens == len(cards.ids(EVERYTHING, cards.hermes())) + 1
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens


def test_a_stream_has_the_typed_events_in_order_and_is_stored_as_it_was_sent(server, gateway):
    gateway.script = saying(EVERYTHING)
    events = checked(send(server, PATH, BODY | {"tools": [WEATHER], "stream": True}).events)
    kinds = " ".join(kind for kind, _ in groupby(event["type"].removeprefix("response.") for event in events))
    assert kinds == (
        "created in_progress "
        "output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done "
        "output_item.done "
        "output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done "
        "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed"
    )
    response = events[-1]["response"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == response["output"]
    assert all(
        response["output"][event["output_index"]]["id"] == event["item_id"] for event in events if "item_id" in event
    )
    assert send(server, f"{PATH}/{response['id']}").json == response
    assert send(server, f"{PATH}/{response['id']}?stream=true&starting_after=3").events == events[4:]


def test_a_conversation_gives_one_prompt_however_it_is_sent(server, gateway, client):
    gateway.script = saying(EVERYTHING)
    first = client.responses.create(**BODY, tools=[WEATHER], instructions="Old")
    function = first.output[-1]
    result = {"type": "function_call_output", "call_id": function.call_id, "output": "Rain"}
    opening = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    for fields in (
        {"previous_response_id": first.id, "input": [result]},
        {"input": [opening, *first.output, result]},
        {"input": [opening, *({"type": "item_reference", "id": item.id} for item in first.output), result]},
    ):
        client.responses.create(model="hermes", tools=[WEATHER], instructions="New", **fields)
    prompts = [request.work.prompt for request in gateway.requests[1:]]

    calls = [{"id": function.call_id, "function": {"name": "weather", "arguments": function.arguments}}]
    messages = [
        {"role": "system", "content": "New"},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Let me look.", "reasoning": "Hm, rain?", "tool_calls": calls},
        {"role": "tool", "name": "weather", "tool_call_id": function.call_id, "content": "Rain"},
    ]
    tool = {"type": "function", "function": {"name": "weather", "description": "", "parameters": WEATHER["parameters"]}}
    assert prompts == [chat_prompt(server, messages, tools=[tool])] * 3


def test_a_response_outlives_the_one_before_it_and_lists_its_input(server, client):
    first = client.responses.create(**BODY)
    second = client.responses.create(model="hermes", input="More", previous_response_id=first.id)
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)
    items = client.responses.input_items.list(second.id, order="asc", limit=1)
    assert [item.content[0].text for item in items] == ["Hi", "Hello there, world", "More"]
    assert ResponseItemList.model_validate(send(server, f"{PATH}/{second.id}/input_items").json).data[0].role == "user"


def test_developer_messages_reach_a_template_that_takes_one_system_message(server, gateway):
    items = [("developer", "b"), ("user", "c"), ("developer", "d")]
    send(server, PATH, BODY | {"instructions": "a", "input": [{"role": role, "content": text} for role, text in items]})
    messages = [{"role": "system", "content": "a\n\nb"}, {"role": "user", "content": "c\n\nd"}]
    assert gateway.requests[0].work.prompt == chat_prompt(server, messages)


def test_parse_gives_the_clients_own_type(gateway, client):
    class City(BaseModel):
        name: str

    gateway.script = saying('{"name": "Oslo"}')
    assert client.responses.parse(**BODY, text_format=City).output_parsed == City(name="Oslo")
    with client.responses.stream(**BODY, text_format=City) as stream:
        assert stream.get_final_response().output_parsed == City(name="Oslo")
    assert all("City" in request.work.sampling.grammar for request in gateway.requests)


def test_custom_and_namespaced_tools_are_called_and_hosted_ones_are_named(server, gateway):
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]},
        {"type": "web_search"},
    ]
    gateway.script = saying(call("patch", '{"input": "a\\n  b"}') + call("sky__weather", '{"city": "Oslo"}'))
    reply = send(server, PATH, BODY | {"tools": tools, "stream": True})
    response = checked(reply.events)[-1]["response"]
    custom, function = response["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "a\n  b")
    assert (function["namespace"], function["name"]) == ("sky", "weather")
    assert reply.headers["x-baton-ignored-tools"] == "web_search"
    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": ""} for item in (custom, function)
    ]
    assert (
        send(server, PATH, BODY | {"tools": tools, "previous_response_id": response["id"], "input": results}).status
        == 200
    )


def test_an_output_that_is_cut_short_is_incomplete_and_has_its_logprobs(server):
    response = Response.model_validate(send(server, PATH, BODY | {"max_output_tokens": 2, "top_logprobs": 3}).json)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    scores = response.output[0].content[0].logprobs
    assert [(score.token, len(score.top_logprobs)) for score in scores] == [("Hello", 3), (" there", 3)]


def test_a_message_has_the_logprobs_of_its_own_tokens_alone(server, gateway):
    gateway.script = saying("<think>Hm</think>\n\nHi there")
    [part] = send(server, PATH, BODY | {"include": ["message.output_text.logprobs"]}).json["output"][1]["content"]
    assert [score["token"] for score in part["logprobs"]] == ["Hi", " there"]


def test_it_counts_the_tokens_of_an_input(client):
    assert (
        client.responses.input_tokens.count(**BODY).input_tokens == client.responses.create(**BODY).usage.input_tokens
    )


def test_readers_that_stall_hold_only_so_much_from_the_store():
    with closing(Server({"hermes": cards.sentencepiece()}, body_memory=64 * 2**20)) as server:
        server.gateway.script = saying("a")
        path = f"{PATH}/{send(server, PATH, BODY | {'user': 'a' * 7 * 2**20}).json['id']}"
        with closing(start(server, f"{path}?stream=true")) as stalled, closing(stalled.getresponse()):
            assert send(server, path).status == 429
        until(lambda: send(server, path).status == 200, "its share is free again")


def test_a_failure_in_mid_stream_is_its_last_event(server, gateway):
    gateway.script = lambda request: [Token(*cards.ids("Hello")), End(Outcome.FAILED, "It broke.")]
    events = checked(send(server, PATH, BODY | {"stream": True}).events)
    assert (text_of(events), events[-1]["type"]) == ("Hello", "response.failed")
    assert events[-1]["response"]["error"] == {"code": "server_error", "message": "It broke."}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [{"content": "a"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].image_url"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "input[0].call_id"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id"),
        ({"input": "a " * 600}, "input"),
        ({"max_output_tokens": 600}, "max_output_tokens"),
        ({"previous_response_id": "resp_" + "0" * 32}, "previous_response_id"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools[0].name"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [WEATHER, {"type": "a\r\nb: c"}]}, "tools[1].type"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"background": True, "store": False}, "store"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"n": 2}, "n"),
        ({"prompt_cache_key": 7}, "prompt_cache_key"),
        ({"max_tool_calls": "9" * 25}, "max_tool_calls"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "web_search"}] * 600}]}, "tools"),
    ],
)
def test_a_bad_body_is_a_400_that_names_the_field(server, gateway, fields, param):
    reply = send(server, PATH, BODY | fields)
    assert (reply.status, reply.error["param"]) == (400, param)
    assert f"`{param}`" in reply.error["message"] and not gateway.requests


def test_a_response_that_is_not_to_be_stored_is_not(server):
    assert send(server, f"{PATH}/{send(server, PATH, BODY | {'store': False}).json['id']}").status == 404


def test_no_tenant_reaches_anothers_response():
    keyring = Keyring(has_file=True)
    keyring.load(b"tenants: {a: {keys: a}, b: {keys: b}}")
    with closing(Server({"hermes": cards.sentencepiece()}, keyring=keyring)) as server:
        server.gateway.script = saying("a")
        own, other = {"x-api-key": "a"}, {"x-api-key": "b"}
        response = send(server, PATH, BODY, own).json
        for method, tail in (
            ("GET", ""),
            ("GET", "?stream=true"),
            ("GET", "/input_items"),
            ("POST", "/cancel"),
            ("DELETE", ""),
        ):
            assert send(server, f"{PATH}/{response['id']}{tail}", None, other, method).status == 404
        for fields in {"previous_response_id": response["id"]}, {"input": [{"id": response["output"][0]["id"]}]}:
            assert send(server, PATH, BODY | fields, other).status == 400
            assert send(server, PATH, BODY | fields, own).status == 200


def test_while_the_store_is_down_only_requests_that_need_it_fail(tmp_path):
    (tmp_path / "folder").write_text("a file, where the store's folder should be")
    store = StoreSettings(location=str(tmp_path / "folder" / "store"))
    with closing(Server({"hermes": cards.sentencepiece()}, store=store)) as server:
        server.gateway.script = saying("a")
        for fields in {"store": True}, {"background": True}, {"previous_response_id": "resp_" + "0" * 32}:
            reply = send(server, PATH, BODY | fields)
            assert (reply.status, reply.error["code"]) == (503, "store_unavailable")
        assert not server.gateway.requests
        assert send(server, PATH, BODY).json["store"] is False
        assert send(server, PATH, BODY | {"stream": True}).events[-1]["response"]["store"] is False
        (tmp_path / "folder").unlink()
        until(lambda: send(server, PATH, BODY).json["store"], "responses are stored again")
