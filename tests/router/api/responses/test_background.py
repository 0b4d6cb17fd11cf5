"""Routers that share a store, each with ranks that follow a script."""

import json
from contextlib import ExitStack, closing

import pytest
from msgspec.structs import replace

from adapter.chat_settings import ChatSettings
from adapter.results import Token
from router.api.jobs import JOBS
from router.request import End, Outcome
from router.settings import StoreSettings
from router.store.entries import Key, Lease
from router.tenants.keyring import Keyring
from tests.processes import until
from tests.router.api import cards
from tests.router.api.gateway import Server, silent
from tests.router.api.responses.calls import WEATHER, call, checked, text_of
from tests.router.api.wire import finish, send, start

PATH = "/v1/responses"
BODY = {"input": "Hi", "background": True, "tools": [WEATHER]}
OUTPUT = "<think>Hm 🌧</think>Let me look." + call("weather", '{"city": "Zürich"}') + call("weather", '{"city": "Oslo"}')


@pytest.fixture
def new_router(tmp_path, monkeypatch):
    monkeypatch.setattr("router.api.jobs.CLAIM_SECONDS", 0.02)
    monkeypatch.setattr("router.api.jobs.WRITE_SECONDS", 0.01)
    with ExitStack() as stack:

        def new_router(card=None, **options):
            store = StoreSettings(location=str(tmp_path / "store"))
            server = stack.enter_context(closing(Server({"hermes": card or cards.hermes()}, store=store, **options)))
            server.gateway.script = silent
            return server

        yield new_router


def tokens(text):
    return [Token(id) for id in cards.ids(text, cards.hermes())]


def until_text(server, id, text):
    until(lambda: text in json.dumps(send(server, f"{PATH}/{id}").json["output"]), f"{text!r} is stored")


def hand_over(server):
    server.wait(server.runner.app[JOBS].close(server.runner.app))


def test_it_is_queued_then_in_progress_then_completed(new_router):
    server = new_router()
    response = send(server, PATH, BODY).json
    assert (response["status"], response["background"], response["output"]) == ("queued", True, [])
    request, path = server.arrival(), f"{PATH}/{response['id']}"
    server.deliver(request, *tokens("Hello"))
    until_text(server, response["id"], "Hello")
    assert send(server, path).json["status"] == "in_progress"
    assert send(server, PATH, BODY | {"previous_response_id": response["id"]}).status == 400
    server.deliver(request, *tokens(" there"), Token(cards.EOS), End(Outcome.STOP))
    events = checked(send(server, f"{path}?stream=true").events)
    assert [event["type"] for event in events[:3]] == ["response.created", "response.queued", "response.in_progress"]
    assert text_of(events) == "Hello there" and events[-1]["response"] == send(server, path).json


def with_adapter(server, digest):
    served = server.gateway.served
    served["sql"] = replace(served["hermes"], name="sql", lora=digest, parent="hermes")
    return server


def test_it_goes_on_with_the_adapter_that_it_began_with_or_fails(new_router):
    first = with_adapter(new_router(), "old")
    id = send(first, PATH, BODY | {"model": "sql"}).json["id"]
    first.deliver(first.arrival(), *tokens("Hello"))
    until_text(first, id, "Hello")
    second = with_adapter(new_router(), "new")
    hand_over(first)
    work = second.arrival().work
    assert (work.lora, work.output) == ("old", cards.ids("Hello", cards.hermes()))
    hand_over(second)
    without = new_router()
    error = until(lambda: send(without, f"{PATH}/{id}").json["error"], "it has failed")
    assert "'sql' is not served" in error["message"] and not without.gateway.requests


def test_routers_that_take_over_at_any_token_give_the_events_of_an_unbroken_run(new_router):
    server, output = new_router(), tokens(OUTPUT)
    unbroken = start(server, PATH, BODY | {"stream": True})
    server.deliver(server.arrival(), *output, Token(cards.EOS), End(Outcome.STOP))
    expected = finish(unbroken).events

    broken = start(server, PATH, BODY | {"stream": True, "cache_salt": "salt"})
    first = server.arrival()
    request, key = first, Key("default", first.id.removesuffix("-0"))
    for place, token in enumerate(output, 1):
        request.fingerprint = "weights"
        server.deliver(request, token)
        until(lambda count=place: server.wait(server.backend.store.read(key, 1 + count)), "the token is stored")
        hand_over(server)
        server.wait(server.runner.app[JOBS].open(server.runner.app))
        request = server.arrival()
        assert request.work.output == [each.id for each in output[:place]] and request.fingerprint == "weights"
        assert request.model.fingerprint == "weights"  # so no other version is drawn for it
        assert (request.work.sampling, request.work.cache_salt) == (first.work.sampling, "salt")
    server.deliver(request, Token(cards.EOS), End(Outcome.STOP))

    events = checked(finish(broken).events)
    assert [(each["type"], each.get("delta")) for each in events] == [
        (each["type"], each.get("delta")) for each in expected
    ]
    assert events[-1]["response"]["usage"] == expected[-1]["response"]["usage"]
    assert len({item["call_id"] for item in events[-1]["response"]["output"][2:]}) == 2


def test_a_router_that_has_lost_its_lease_adds_nothing_and_stops(new_router):
    old = new_router()
    id = send(old, PATH, BODY).json["id"]
    stale = old.arrival()
    old.deliver(stale, *tokens("One"))
    until_text(old, id, "One")
    new, jobs = new_router(), old.runner.app[JOBS]
    old.on_loop(jobs._claiming.cancel)

    def taken_over():  # as if the old one had been frozen for longer than its lease
        for job in list(jobs._running.values()):
            old.wait(old.backend.store.append(job.key, job.holder, b"", 0))
        return new.gateway.requests

    [fresh] = until(taken_over, "the new router has taken over")
    old.deliver(stale, *tokens(" stale"))
    assert old.closed() == (stale, Outcome.CANCELLED)
    new.deliver(fresh, *tokens(" two"), Token(cards.EOS), End(Outcome.STOP))
    assert text_of(checked(send(old, f"{PATH}/{id}?stream=true").events)) == "One two"


@pytest.mark.parametrize("method", ["POST", "DELETE"])
def test_any_router_can_cancel_or_delete_it(new_router, method):
    owner, other = new_router(), new_router()
    id = send(owner, PATH, BODY).json["id"]
    request = owner.arrival()
    owner.deliver(request, *tokens("Hello"))
    until_text(other, id, "Hello")
    reply = send(other, f"{PATH}/{id}" + "/cancel" * (method == "POST"), method=method)
    owner.deliver(request, *tokens(" late"))
    assert owner.closed() == (request, Outcome.CANCELLED)
    if method == "POST":
        assert (reply.json["status"], reply.json["output"][0]["content"][0]["text"]) == ("cancelled", "Hello")
        assert send(owner, f"{PATH}/{id}/cancel", method="POST").json == reply.json
    else:
        assert reply.json["deleted"] and send(owner, f"{PATH}/{id}").status == 404


def test_it_goes_on_when_its_client_leaves_and_fails_when_its_ranks_do(new_router):
    server = new_router()
    with closing(start(server, PATH, BODY | {"stream": True})) as connection:
        lines = connection.getresponse()
        id = next(json.loads(line[6:]) for line in lines if line.startswith(b"data:"))["response"]["id"]
        lines.close()
    server.deliver(server.arrival(), *tokens("Hello"), End(Outcome.FAILED, "It broke."))
    events = checked(send(server, f"{PATH}/{id}?stream=true&starting_after=0").events, 1)
    assert (text_of(events), events[-1]["response"]["error"]["message"]) == ("Hello", "It broke.")


def test_it_counts_as_one_of_its_tenants_requests_until_it_ends(new_router):
    keyring, key = Keyring(has_file=True), {"x-api-key": "a"}
    keyring.load(b"tenants: {a: {keys: a, max_requests: 1}}")
    server = new_router(keyring=keyring)
    id = send(server, PATH, BODY, key).json["id"]
    request = server.arrival()
    assert send(server, PATH, BODY, key).status == 429
    assert send(server, f"{PATH}/{id}/cancel", None, key, "POST").status == 200
    server.deliver(request, *tokens("Hello"))
    server.closed()
    assert send(server, PATH, BODY, key).status == 200


def test_jobs_that_were_put_off_keep_to_their_tenants_limit(new_router):
    keyring, key = Keyring(has_file=True), {"x-api-key": "a"}
    keyring.load(b"tenants: {a: {keys: a, max_requests: 1}}")
    server = new_router(keyring=keyring)
    jobs = server.runner.app[JOBS]
    for _ in range(3):
        send(server, PATH, BODY, key)
        server.arrival()
        hand_over(server)
    server.wait(jobs.open(server.runner.app))
    server.arrival()
    until(lambda: len(jobs._running) == 1, "the others have been put off again")
    assert len(server.gateway.requests) == 4


def test_it_fails_if_the_new_router_would_parse_it_differently(new_router):
    old = new_router()
    id = send(old, PATH, BODY).json["id"]
    old.deliver(old.arrival(), *tokens("<think>Hm"))
    until_text(old, id, "Hm")
    hand_over(old)
    new = new_router(card=replace(cards.hermes(), chat=ChatSettings(reasoning_parser="mistral")))
    last = send(new, f"{PATH}/{id}?stream=true").events[-1]
    assert last["type"] == "response.failed" and "has changed" in last["response"]["error"]["message"]


def test_one_whose_client_got_an_error_from_the_store_never_runs(new_router):
    server, key = new_router(), Key("default", "resp_" + "0" * 32)
    server.wait(server.backend.store.create(key, [b"{}"], Lease("gone", "hermes")))
    server.wait(server.backend.store.append(key, "gone", b"", 0))
    until(lambda: server.wait(server.backend.store.read(key)) is None, "it is deleted")
    assert not server.gateway.requests
