"""The API key, the cluster secret, and what stays private."""

import json
import socket
from contextlib import suppress
from types import SimpleNamespace

import openai
import pytest
import zmq

from adapter.auth import Keys
from adapter.handoff import Hello, Pull, Release
from adapter.messages import Cancel, Claim, Dispatch, GetPayload, Submit
from adapter.registration import SIGNATURE_HEADER
from adapter.roles import Stage
from adapter.wire import encode
from adapter.work import TextWork
from tests.adapter.poller import Poller, handoff_address
from tests.processes import free_ports, node, router, until
from tests.system.calls import stream

SECRET, KEY = "correct horse battery staple", "sk-only-for-friends"
ENV = {"BATON_CLUSTER_SECRET": SECRET, "BATON_LOG_LEVEL": "debug", "BATON_SERVED_MODEL_NAME": "tiny"}


@pytest.fixture(scope="module")
def nodes(tiny, faults):
    """The prefill node hands off in plain, and the other encrypts."""
    (port,) = free_ports(1)
    flags, env = ("--router", f"http://127.0.0.1:{port}", "--transport", "tcp"), ENV | faults.env
    with (
        node(tiny, "prefill=1", *flags, "--handoff-encryption", "off", env=env) as plain,
        node(tiny, "decode=1", *flags, env=env) as encrypted,
    ):
        yield port, plain.started(), encrypted.started()


@pytest.fixture(scope="module")
def server(nodes):
    with router([], "--port", nodes[0], "--split", "always", env=ENV | {"BATON_API_KEY": KEY + "\n"}) as command:
        command.key = KEY
        yield command.started().until_ranks(2)


def member():
    """The socket options of a member of the cluster."""
    Keys(SECRET).admit(options := SimpleNamespace())
    return vars(options)


def test_the_api_key_guards_all_but_the_probes_and_the_metrics(server):
    rank = server.ranks()[0]["id"]
    posts = ["/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/v1/images/generations", "/v1/images/edits"]
    posts += ["/tokenize", "/detokenize", f"/ranks/{rank}/role"]
    for wrong in ({"Authorization": ""}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": "Bearer é"}):
        assert {server.http(path, {}, wrong)[0] for path in posts} == {401}
        assert {server.http(path, None, wrong)[0] for path in ("/v1/models", "/ranks", "/v1/images/files/x")} == {401}
        assert {server.http(path, None, wrong)[0] for path in ("/health", "/ready", "/metrics")} == {200}
    with pytest.raises(openai.AuthenticationError):
        server.client().with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("which", ["control", "handoff"])
def test_only_a_member_gets_an_answer_from_a_guarded_socket(server, context, which):
    rank = server.ranks(role="decode")[0]
    address = rank["address"] if which == "control" else handoff_address(rank)
    public, secret = zmq.curve_keypair()
    own = {"curve_secretkey": secret, "curve_publickey": public}
    callers = {
        "no key": {},
        "a wrong key": own | {"curve_serverkey": zmq.curve_keypair()[0]},
        "only the server's public key": member() | own,
        "the secret": member(),
    }
    answered = []
    for has, options in callers.items():
        with Poller(context, address, **options) as caller:
            with suppress(zmq.Again):
                caller.send({"task_id": "1", "cmd": "get_payload"} if which == "control" else encode(Hello()))
            if not caller.hung_up_on():
                answered.append(has)
    assert answered == ["the secret"]


def test_a_plain_handoff_socket_gives_blocks_only_for_the_attempts_token(server, context):
    (rank,), token = server.ranks(role="prefill"), b"t" * 16
    with Poller(context, rank["address"]) as stranger:
        assert stranger.hung_up_on()
    control, puller = Poller(context, rank["address"], **member()), Poller(context, handoff_address(rank))
    control.send(encode(GetPayload("", Claim())))
    lease = control.receive()["report"]["lease"]
    submit = Submit("task", "request", TextWork([7] * 20, 2), (Stage.PREFILL,), token, hands_off=True)
    control.send(encode(Dispatch("", lease, 1, [submit])))
    control.receive()
    boot = rank["payload"]["boot_id"]
    for ask in (Pull("task", boot, b"x" * 16, 0), Pull("task", boot, b"", 0), Release("task", boot, b"x" * 16)):
        puller.send(encode(ask))
        assert puller.receive() == {"type": "Verdict", "leg": "task", "held": False}
    puller.send(encode(Pull("task", boot, token, 0)))
    while len(frames := puller.socket.recv_multipart()) < 3:
        assert b"Pending" in frames[1]
    assert len(frames[2]) == 2 * rank["payload"]["block_bytes"]
    control.send(encode(Dispatch("", lease, 2, [Cancel("task")])))
    server.until_idle()


def test_an_encrypted_handoff_gives_the_same_text_as_a_plain_one(server):
    def swap():
        for rank in server.ranks():
            role = {"prefill": "decode", "decode": "prefill"}[rank["role"]]
            assert server.http(f"/ranks/{rank['id']}/role", {"role": role})[0] == 200
            until(lambda rank=rank, role=role: server.ranks(id=rank["id"], role=role), "the router sees the role")

    plain = stream(server, "b" * 100, cache_salt="plain")
    swap()
    assert stream(server, "b" * 100, cache_salt="encrypted") == plain
    (puller,) = server.ranks(role="decode")
    assert not puller["payload"]["handoff_encrypted"]
    until(lambda: list(server.ranks(role="decode")[0]["payload"]["transports"].values()) == ["tcp"], "it has pulled")
    swap()
    assert server.metric("baton_retries_total") == 0


def test_registration_takes_the_secret_and_not_the_api_key(server):
    body = {"ports": free_ports(1)}
    assert server.http("/ranks", body)[0] == 403
    forged = Keys("another secret, just as long").sign(json.dumps(body).encode())
    assert server.http("/ranks", body, {SIGNATURE_HEADER: forged})[0] == 403
    assert len(server.ranks()) == 2


def test_cache_salt_keeps_tenants_prefixes_apart(server):
    def cached(salt):
        create = server.client().completions.create
        reply = create(model="tiny", prompt="s" * 100, max_tokens=2, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ("ann", "ann", "bob", None, "bob")] == [0, 96, 0, 0, 96]


def test_prompts_and_secrets_stay_out_of_logs_pages_and_command_lines(server, nodes, faults):
    prompt = "my-private-diagnosis"
    stream(server, prompt, cache_salt=prompt, stop=[prompt])
    assert server.http("/v1/completions", {"prompt": prompt, "regex": f"{prompt}("})[0] == 400
    assert server.http("/v1/chat/completions", {"messages": prompt})[0] == 400
    with socket.create_connection(("127.0.0.1", nodes[0])) as raw:
        raw.sendall(f"POST /v1/completions HTTP/1.1\r\nAuthorization : Bearer {KEY}\r\n\r\n{prompt}".encode())
        assert b" 400 " in raw.recv(100)
    with faults.planted("raise", at=0):
        assert server.http("/v1/completions", {"prompt": prompt})[0] == 500
    commands = [server, *nodes[1:]]
    for command in commands[:2]:
        command.expect("MemoryError: injected")
    seen = [command.log + command.http("/metrics")[1] for command in commands] + [server.http("/ranks")[1]]
    seen += [" ".join(process.cmdline()) for command in commands for process in command.family()]
    lines = "\n".join(seen).splitlines()
    assert [line for line in lines for private in (prompt, SECRET, KEY) if private in line] == []
