import json
from functools import cache

import pytest
from llguidance import LLMatcher, LLTokenizer

from router.generate.chat_format import CallFormat, Thinking
from router.generate.conversation import Function
from router.generate.grammar import build_grammar
from router.generate.tool_calls import Calling
from tests.router.api import cards
from tests.router.api.openai.test_chat import CITY, HI, TOOLS, call
from tests.router.api.wire import send

OSLO = '{"city": "Oslo"}'
TAGGED = f"<tool_call>\n{call('Oslo')}\n</tool_call>"
BARE = call("Oslo", "parameters")
OBJECT = {"response_format": {"type": "json_object"}}
STRICT = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]
ONE_OF = {"oneOf": [CITY, {"type": "object"}]}
UNIQUE = {"type": "array", "uniqueItems": True}
NAMED = {"type": "function", "function": {"name": "weather"}}


@cache
def rank_tokenizer(source: str) -> LLTokenizer:
    return LLTokenizer(source, eos_token=cards.EOS)


def allows(card, grammar: str, text: str) -> bool:
    matcher = LLMatcher(rank_tokenizer(card.tokenizer), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(cards.ids(text, card)) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("model", "fields", "good", "bad"),
    [
        ("org/smol", OBJECT, ["{}", '{\n  "a": [1, 2]\n}'], ["[]", "{\n\n\n}", "{" + " " * 40 + "}"]),
        ("org/smol", {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}, [OSLO], ["{}"]),
        ("org/smol", {"guided_json": CITY | {"x-guidance": {"whitespace_pattern": " +"}}}, [OSLO], ['{   "city":""}']),
        ("org/smol", {"guided_json": ONE_OF | {"x-guidance": {"coerce_one_of": True}}}, [OSLO], ["1"]),
        ("org/smol", {"guided_json": UNIQUE | {"x-guidance": {"lenient": True}}}, ["[1, 1]"], ["1"]),
        ("org/smol", {"json_schema": json.dumps(CITY)}, [OSLO], ["{}"]),
        ("org/smol", {"structured_outputs": {"json": CITY, "disable_any_whitespace": True}}, ['{"city":""}'], [OSLO]),
        ("org/smol", {"regex": r'\d+/"é\n'}, ['12/"é\n'], ["12"]),
        ("org/smol", {"guided_regex": "^a|b$"}, ["a", "b"], ["ab"]),
        ("org/smol", {"structured_outputs": {"choice": ["a.", '"🦜']}}, ["a.", '"🦜'], ["ab"]),
        ("hermes", OBJECT, ["{}", "<think>\nx < y\n</think>\n\n{}"], ["<think>a", "<think></think>no", "no"]),
        ("hermes", OBJECT | {"chat_template_kwargs": {"prefill_thought": True}}, ["a</think>{}"], ["{}"]),
        ("hermes", OBJECT | {"reasoning_effort": "none"}, ["{}"], ["<think></think>{}"]),
        ("hermes", {"tools": TOOLS, "tool_choice": "required"}, [TAGGED, f"{TAGGED}\n{TAGGED}"], ["no", BARE]),
        ("hermes", {"tools": TOOLS, "tool_choice": NAMED}, [f"<think>a</think>\n\n{TAGGED}"], [f"{TAGGED}\n{TAGGED}"]),
        (
            "hermes",
            {"tools": STRICT},
            ["no", f"So:\n{TAGGED}", "<think>a</think>\n\nno"],
            [TAGGED.replace("city", "x")],
        ),
        ("hermes", {"tools": TOOLS, **OBJECT}, [TAGGED, OSLO], ["no"]),
        ("llama", {"tools": TOOLS, "tool_choice": "required"}, [BARE, f"{BARE}; {BARE}"], ["no", OSLO]),
        (
            "llama",
            {"tools": STRICT},
            ["no", BARE, f"<|python_tag|>{BARE}"],
            [BARE.replace("city", "x"), "<|python_tag|>no"],
        ),
        ("llama", {"tools": TOOLS, "guided_json": CITY}, [BARE, OSLO], ["no"]),
        ("llama", {"tools": TOOLS, **OBJECT}, [BARE, '{"name": "Ada"}', '{"number": 1}'], ["no"]),
    ],
)
def test_the_ranks_get_a_grammar_of_just_what_was_asked(server, model, fields, good, bad):
    assert send(server, "/v1/chat/completions", {"model": model, "messages": HI, **fields}).status == 200
    request = server.arrival()
    assert [text for text in good + bad if allows(request.model.card, request.work.sampling.grammar, text)] == good


def test_tags_that_are_not_tokens_are_matched_as_text():
    calling = Calling(CallFormat.HERMES, [Function("weather", CITY)], required=False, parallel=True)
    grammar = build_grammar(None, calling, Thinking.OPEN, {})
    assert allows(cards.smol(), grammar, f"a < b</think>\n\nSo: {TAGGED}")
    assert not allows(cards.smol(), grammar, "a</think>So: <tool_call>\n{}")


def test_each_tool_keeps_its_own_definitions():
    def function(name, kind):
        return Function(name, {"properties": {"x": {"$ref": "#/$defs/X"}}, "$defs": {"X": {"type": kind}}})

    calling = Calling(CallFormat.LLAMA, [function("f", "integer"), function("g", "string")], True, False)
    grammar = build_grammar(None, calling, Thinking.NO, {})
    texts = [json.dumps({"name": name, "parameters": {"x": 1}}) for name in "fg"]
    assert [allows(cards.smol(), grammar, text) for text in texts] == [True, False]


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(5000)}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"regex": "(a"}, "regex"),
        ({"guided_json": {"type": "nonsense"}}, "guided_json"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": {"$ref": "#/nowhere"}}, "guided_json"),
        ({"guided_json": CHAIN}, "guided_json"),  # it would overflow llguidance's stack
        ({"guided_json": {"properties": {str(i): {} for i in range(40_000)}}}, "guided_json"),  # and so would this
        ({"guided_json": ONE_OF}, "guided_json"),
        ({"guided_json": UNIQUE}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"regex": "a", **OBJECT}, "regex"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "structured_outputs.grammar"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused(server, fields, param):
    reply = send(server, "/v1/completions", {"model": "org/smol", "prompt": "a", **fields})
    assert (reply.status, reply.error["param"]) == (400, param)
