"""The state machines between tokens and deltas, against plain definitions of what they should give."""

from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jinja2.exceptions import SecurityError
from msgspec import structs
from tokenizers import Tokenizer

from router.generate.chat_format import CallFormat, ChatFormat, Thinking
from router.generate.conversation import Function
from router.generate.detokenizer import Detokenizer
from router.generate.output_parser import OutputParser
from router.generate.stops import StopScanner, StopStrings
from router.generate.template import SANDBOX
from router.generate.tool_calls import Calling
from router.generate.vocabulary import Vocabulary
from tests.router.api import cards

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@cache
def vocabulary(card) -> Vocabulary:
    return Vocabulary(card())


def detokenize(card, ids) -> list[str]:
    detokenizer = Detokenizer(vocabulary(card), frozenset(), fresh=True)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def test_a_tokenizer_that_was_saved_for_training_neither_cuts_nor_pads_a_prompt():
    tokenizer = Tokenizer.from_str(cards.smol().tokenizer)
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=8)
    words, text = Vocabulary(structs.replace(cards.smol(), tokenizer=tokenizer.to_str())), " one two three four five"
    assert words.encode(text, "prompt", limit=100, special=False) == cards.ids(text)


@seeded
@given(st.text("ab é世🦜\n\ufffd"))
def test_sentencepiece_text_comes_back_as_it_was(text):
    assert "".join(detokenize(cards.sentencepiece, cards.ids(text, cards.sentencepiece()))) == text


@seeded
@given(st.lists(st.integers(0, 300) | st.integers(0, 49200)))
@example([141, 49152, 111])  # an id past those of the tokenizer, within a character
def test_any_byte_level_tokens_read_as_the_tokenizer_decodes_them(ids):
    assert "".join(detokenize(cards.smol, ids)) == vocabulary(cards.smol).decode(ids)


@seeded
@given(st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=4), st.lists(st.text("abc", max_size=4)))
def test_text_is_cut_at_the_stop_string_that_ends_first(stops, pieces):
    scanner, sent = StopScanner(StopStrings(stops)), ""
    for piece in pieces:
        if scanner.found is None:
            sent += scanner.push(piece)
            assert any(stop.startswith(scanner.held) for stop in stops)
    text = "".join(pieces)
    hits = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert sent + scanner.held == (text[: min(hits)[1]] if hits else text)


def split(pieces, form, parallel=True):
    parser = OutputParser(Thinking.MAYBE, form and Calling(form, [Function("f")], False, parallel))
    parts = [*map(parser.push, pieces), parser.push("", last=True)]
    calls = {}
    for call in (call for part in parts for call in part.calls):
        calls.setdefault(call["index"], [call["function"].get("name"), ""])[1] += call["function"]["arguments"]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), list(calls.values())


HERMES, LLAMA = CallFormat.HERMES, CallFormat.LLAMA


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (
            HERMES,
            '<tool_call>{"name":"f","arguments":{"a":"}\\"</tool_call>"}}</tool_call>',
            "",
            ['{"a":"}\\"</tool_call>"}'],
        ),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call> Done', "Done", ['{"a":1}']),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", ["{}"]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{}"}', "", ["{}"]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1}\n</tool_call>', "", ['{"a": 1}']),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a', "", ['{"a']),
        (HERMES, "a <tool_call> {oops} </tool_call> <to ", "a <tool_call> {oops} </tool_call> <to ", []),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', "", ["{}"]),
        (LLAMA, ' {"name": "Ada", "parameters": {}} ', ' {"name": "Ada", "parameters": {}} ', []),
        (LLAMA, '{"name": "f', '{"name": "f', []),
        (None, " <thin", " <thin", []),
    ],
)
def test_calls_are_read_as_models_really_write_them(form, text, content, calls):
    assert split([text], form) == split(text, form) == ("", content, [["f", arguments] for arguments in calls])


def test_without_parallel_calls_only_the_first_counts():
    assert split(['{"name": "f", "parameters": {}}; {"name": "f", "parameters": {}}'], LLAMA, False)[2] == [["f", "{}"]]


WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f", "arguments": ', "<|python_tag|>", "{}"]


@settings(seeded, max_examples=500)
@given(st.lists(st.sampled_from([*WORDS, *'{}[]<"\\; \na'])), st.sampled_from([HERMES, LLAMA, None]))
def test_the_split_does_not_depend_on_where_tokens_end(words, form):
    text = "".join(words)
    assert split([text], form) == split(words, form) == split(text, form)


def test_a_template_with_xml_calls_is_not_taken_for_hermes():
    assert ChatFormat.of("<tool_call><function=name>").calls is None


@pytest.mark.parametrize("source", ["{{ messages.append(1) }}", "{{ messages.__class__.__mro__ }}"])
def test_a_template_cannot_leave_its_sandbox(source):
    with pytest.raises(SecurityError):
        SANDBOX.from_string(source).render(messages=[])
