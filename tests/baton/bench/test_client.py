import asyncio

import pytest
from aiohttp import web

from baton.bench.calls import Outcome, TextCall
from baton.bench.client import Client, connect
from tests.baton.bench.servers import Server, ending, event, token

LAST = token(finish="length")


def stream_three(script, timeout=60):
    async def call(url):
        async with connect(timeout=timeout) as http:
            return await Client(http, url, "tiny").make(Outcome(TextCall(" a", 3)))

    with Server(script) as server:
        return asyncio.run(call(server.url))


def sending(*parts):
    async def script(_):
        for part in parts:
            yield part

    return script


@pytest.mark.parametrize(
    "parts",
    [
        [token(), token(), LAST, ending(3)],
        [token() * 3, event(choices=[{"text": "", "finish_reason": "length"}], usage={"completion_tokens": 3})],
        [token(""), token(), token(""), LAST, ending(3)],
        [token(), b": keep-alive\n\n", token(), LAST],
        [(token() * 2 + LAST + ending(3)).replace(b"\n", b"\r\n").replace(b"data: ", b"data:")],
        [bytes([byte]) for byte in token() * 2 + LAST + ending(3)],
    ],
    ids=["plain", "llama.cpp", "empty chunks", "no usage", "CRLF and no space", "byte by byte"],
)
def test_each_token_is_timed_once(parts):
    outcome = stream_three(sending(*parts))
    assert (outcome.error, len(outcome.times)) == (None, 3)
    assert outcome.start <= outcome.times[0] <= outcome.times[-1] <= outcome.end


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([token(), token(finish="stop"), ending(2)], "2 tokens, not 3"),
        ([token(), LAST], "2 tokens, not 3"),
        ([token() * 3], "without a finish_reason"),
        ([token(), None], "payload is not completed"),
        ([token() * 2, LAST, event(error={"message": "rank died"}), ending(3)], "rank died"),
        ([token(), b'error: {"message": "full"}\n\n'], "full"),
        ([b"data: {oops\n\n"], "malformed"),
        ([b'data: {"choices": [{"text": "\xff"}]}\n\n'], "Invalid UTF-8"),
    ],
)
def test_short_or_broken_stream_is_a_failure(parts, cause):
    outcome = stream_three(sending(*parts))
    assert outcome.end is None
    assert cause in outcome.error


def test_refusal_gives_the_servers_words_without_terminal_escapes():
    async def script(_):
        raise web.HTTPTooManyRequests(text="too\nbusy\x1b[2J")
        yield

    assert stream_three(script).error == "HTTP 429: too busy[2J"


def test_stream_that_hangs_fails_at_the_timeout():
    async def script(_):
        yield token()
        await asyncio.Event().wait()

    assert "--timeout" in stream_three(script, timeout=0.1).error
