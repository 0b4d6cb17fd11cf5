"""More requests than a small cluster holds, and clients that don't keep up."""

import json
import socket
import urllib.request

import openai
import pytest

from tests.processes import serve, until
from tests.system.calls import later, stream

SLOTS, QUEUE, BLOCKS = 2, 3, 512


@pytest.fixture(scope="module")
def cluster(tiny, faults):
    flags = ("--max-batch", SLOTS, "--max-queue", QUEUE, "--kv-blocks", BLOCKS, "--max-model-len", 6000)
    flags += ("--ranks", "prefill=1,decode=1", "--split", "always", "--served-model-name", "tiny")
    with serve(tiny, *flags, env=faults.env) as server:
        yield server.started()


@pytest.fixture
def server(cluster):
    yield cluster
    cluster.until_idle()


def until_router_has(server, running, waiting):
    def counts():
        return server.metric("baton_requests_running"), server.metric("baton_requests_waiting")

    until(lambda: counts() == (running, waiting), f"{running} requests run and {waiting} wait")


def test_a_full_queue_refuses_with_429_and_its_streams_get_keep_alives(server, faults):
    expected = stream(server)
    with faults.planted("hold", at=10):
        results = [later(stream, server) for _ in range(SLOTS + QUEUE - 1)]
        until_router_has(server, SLOTS, QUEUE - 1)
        body = json.dumps({"prompt": "x", "stream": True}).encode()
        opened = later(urllib.request.urlopen, f"{server.url}/v1/completions", body)
        until_router_has(server, SLOTS, QUEUE)
        with pytest.raises(openai.RateLimitError) as refusal:
            stream(server)
        assert int(refusal.value.response.headers["retry-after"]) > 0
        assert opened().readline() == b": keep-alive\n"
    with opened() as queued:
        assert queued.read().endswith(b"data: [DONE]\n\n")
    assert [result() for result in results] == [expected] * len(results)


def test_a_client_that_never_reads_holds_up_nobody_and_loses_nothing(server):
    """The stream is larger than the 4 MiB that Linux buffers for a socket."""
    expected = stream(server)
    request = {"prompt": "x", "max_tokens": 1500, "n": 6, "logprobs": 20, "ignore_eos": True, "stream": True}
    body, before = json.dumps(request).encode(), server.metric("baton_generation_tokens_total")
    with socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
        reader.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        until(lambda: server.metric("baton_generation_tokens_total") - before == 9000, "the ranks have finished it")
        server.until_idle()
        assert stream(server) == expected
        with reader.makefile("rb") as file:
            events = [line[6:] for line in file if line.startswith(b"data: ")]
    assert sum(map(len, events)) > 4 * 2**20
    assert events.pop() == b"[DONE]\n"
    assert sum(len(json.loads(event)["choices"][0]["logprobs"]["tokens"]) for event in events) == 9000


def test_a_request_is_preempted_when_blocks_run_out_and_resumes_unchanged(server):
    """The two are admitted together, and outgrow the cache."""
    prompts = ["a" * 3990, "b" * 3990]
    expected = [stream(server, prompt, max_tokens=400) for prompt in prompts]
    extras = {"ignore_eos": True, "return_token_ids": True}
    reply = server.client().completions.create(model="tiny", prompt=prompts, max_tokens=400, seed=1, extra_body=extras)
    assert [(choice.token_ids, choice.text) for choice in reply.choices] == expected
    assert server.metric("baton_retries_total", cause="preempted") > 0


def test_a_request_that_no_rank_could_hold_is_a_400_with_both_numbers(server):
    with pytest.raises(openai.BadRequestError, match=r"(?=.*6,?000)(?=.*7,?000)"):
        stream(server, "a" * 7000)
