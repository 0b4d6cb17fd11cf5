"""No body gives a 500. The scripted gateway also checks each work as a rank would, and a failed check is a 500."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from router.api.openai.chat import ChatBody
from router.api.openai.completions import CompletionBody
from router.api.openai.embeddings import EmbeddingBody
from router.api.openai.image_body import ImageBody
from router.api.openai.tokens import DetokenizeBody, TokenizeBody
from tests.router.api.openai.test_chat import HI, TOOLS
from tests.router.api.openai.test_images import saved
from tests.router.api.wire import send

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)

NUMBERS = [0, 1, 2, -1, 0.5, 1e-320, 1e308, 2**31, 2**63, 2**64 - 1, -(2**63), 10**30, float("nan")]
WORDS = ["", "a", "7", "\0", "\ud800", "é🦜", "8x8", "user", "text", "function", "json_schema", "required", "(", "{}"]
KEYS = [
    "role",
    "content",
    "type",
    "text",
    "function",
    "name",
    "parameters",
    "json",
    "regex",
    "schema",
    "$ref",
    "7",
    "self",
]
values = st.recursive(
    st.sampled_from([None, True, False, *NUMBERS, *WORDS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)


def check(reply):
    assert reply.status in (200, 400, 404), reply.body
    assert b'"server_error"' not in reply.body
    assert reply.status == 200 or reply.error["message"]


@pytest.mark.parametrize(
    ("path", "shape", "valid"),
    [
        ("/v1/completions", CompletionBody, {"model": "org/smol", "prompt": "a"}),
        ("/v1/chat/completions", ChatBody, {"model": "hermes", "messages": HI, "tools": TOOLS}),
        ("/v1/embeddings", EmbeddingBody, {"model": "org/smol", "input": "a"}),
        ("/v1/images/generations", ImageBody, {"prompt": "a"}),
        ("/tokenize", TokenizeBody, {"model": "hermes", "messages": HI}),
        ("/detokenize", DetokenizeBody, {"model": "org/smol", "tokens": [1]}),
    ],
)
def test_any_value_in_any_field_is_served_or_refused(server, path, shape, valid):
    @seeded
    @given(st.dictionaries(st.sampled_from([*shape.__struct_fields__, *shape.unsupported]), values, max_size=2))
    def attempt(fields):
        check(send(server, path, valid | fields))

    assert send(server, path, valid).status == 200  # or every variation could be refused for the same reason
    attempt()


def damaged(data: bytes) -> st.SearchStrategy[bytes]:
    splices = st.tuples(st.integers(0, len(data)), st.integers(0, 30), st.binary(max_size=4))
    return splices.map(lambda splice: data[: splice[0]] + splice[2] + data[splice[0] + splice[1] :])


def form(fields: dict[str, bytes]) -> bytes:
    part = b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    return b"".join(part % (name.encode(), value) for name, value in fields.items()) + b"--edge--\r\n"


CHAT = json.dumps({"model": "hermes", "messages": HI, "tools": TOOLS, "tool_choice": "required"}).encode()
EDIT = {"prompt": b"a", "image": saved(Image.new("RGBA", (9, 9)))}
texts = st.sampled_from([b"\xff", b"inf", b"true", b"null", *(str(number).encode() for number in NUMBERS)])
odd_forms = st.dictionaries(st.sampled_from(ImageBody.__struct_fields__), texts, max_size=2).map(
    lambda f: form(EDIT | f)
)


def test_the_form_and_the_json_are_served_before_they_are_damaged(server):
    edit = send(server, "/v1/images/edits", form(EDIT), {"Content-Type": "multipart/form-data; boundary=edge"})
    assert (edit.status, send(server, "/v1/chat/completions", CHAT).status) == (200, 200)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # aiohttp's, about the broken headers
@settings(seeded, max_examples=300)
@given(damaged(form(EDIT)) | odd_forms, st.sampled_from(["; boundary=edge"] * 8 + ["", "; boundary=\xe9"]))
def test_a_broken_form_is_served_or_refused(server, body, boundary):
    check(send(server, "/v1/images/edits", body, {"Content-Type": f"multipart/form-data{boundary}"}))


@seeded
@given(damaged(CHAT))
def test_broken_json_is_served_or_refused(server, body):
    check(send(server, "/v1/chat/completions", body))
