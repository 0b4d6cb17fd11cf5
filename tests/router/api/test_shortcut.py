"""A stream has the same bytes, whichever way its tokens go."""

import re
from contextlib import closing
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from adapter.results import Token
from router.api.choice import Choice
from tests.router.api import cards
from tests.router.api.gateway import ScriptedGateway, Server, saying
from tests.router.api.wire import send

PROMPTS = {"/v1/completions": {"prompt": "a"}, "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]}}
PIECES = [
    *map(cards.ids, [" one", " two", '"\\\n', "世界", "<|im_start|>", "<|im_end|>"]),
    cards.ids("🦜")[:1],
    [49190],
]
OPTIONS = {
    "model": st.sampled_from(["org/smol", "hermes"]),
    "max_tokens": st.integers(1, 40),
    "ignore_eos": st.booleans(),
    "skip_special_tokens": st.booleans(),
    "stop": st.sampled_from([[], [], ["two one"]]),
    "stop_token_ids": st.sampled_from([[], [], cards.ids(" two")]),
    "stream_options": st.sampled_from([None, {"include_usage": True}, {"continuous_usage_stats": True}]),
}


def stream(server, path, **options):
    reply = send(server, path, {"model": "org/smol", "stream": True, **PROMPTS[path], **options})
    assert reply.status == 200
    return re.sub(rb'"id":"[^"]*"|"created":\d+', b"", reply.body)


def by_outlet(gateway, request, result, deliver=ScriptedGateway.deliver):
    """As an express of one leg and one step would."""
    outlet = isinstance(result, Token) and request.outlet()
    if not (outlet and result.id < len(outlet.quoted) and (text := outlet.quoted[result.id])):
        return deliver(gateway, request, result)
    event = outlet.head + text + outlet.tail
    outlet.transport.write(b"%x\r\n%b\r\n" % (len(event), event))
    outlet.on_sent(1)


@pytest.mark.parametrize("path", PROMPTS)
@settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(pieces=st.lists(st.sampled_from(PIECES), min_size=10, max_size=30), options=st.fixed_dictionaries(OPTIONS))
def test_a_stream_is_the_same_without_the_shortcut(server, path, pieces, options):
    server.gateway.script = saying([id for piece in pieces for id in piece])
    with patch.object(Choice, "plain_run", return_value=0):
        expected = stream(server, path, **options)
    assert stream(server, path, **options) == expected
    with patch.object(ScriptedGateway, "deliver", by_outlet):
        assert stream(server, path, **options) == expected


def test_a_models_name_stays_text_in_an_outlets_frame():
    name, card = "100%d-%b-é", cards.sentencepiece()
    with closing(Server({name: card})) as server, patch.object(ScriptedGateway, "deliver", by_outlet):
        server.gateway.script = saying("a" + " b" * 9)
        events = send(server, "/v1/completions", {"prompt": "a", "stream": True}).events
    assert [(event["model"], event["choices"][0]["text"]) for event in events[1:-1]] == [(name, " b")] * 9


@pytest.mark.parametrize("path", PROMPTS)
def test_nearly_all_of_a_plain_stream_takes_the_shortcut(server, path):
    server.gateway.script = saying(" one" * 100)
    with patch.object(Choice, "advance", autospec=True, side_effect=Choice.advance) as advance:
        assert stream(server, path, max_tokens=100).count(b'" one"') == 100
    assert advance.call_count < 10
