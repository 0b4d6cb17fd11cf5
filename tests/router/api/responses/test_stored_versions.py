"""What each version of the store held still opens. Its files are never edited: a new version gets new ones."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import redis

from adapter.results import Token
from router.api import jobs
from router.request import End, Outcome
from router.settings import StoreSettings
from tests.router.api import cards
from tests.router.api.gateway import Server
from tests.router.api.wire import send
from tests.valkey import ValkeyServer

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture(params=["sqlite", "valkey"])
def location(request, tmp_path):
    """A store that holds a finished response, and a background one that follows it and was left in mid-call."""
    with closing(sqlite3.connect(tmp_path / "store")) as db:
        db.executescript((VERSION_1 / "store.sql").read_text())
        chunks = db.execute(
            "SELECT id, data FROM chunks JOIN entries ON entry = number ORDER BY entry, place"
        ).fetchall()
    if request.param == "sqlite":
        yield str(tmp_path / "store")
        return
    with ValkeyServer(tmp_path) as valkey, redis.from_url(valkey.url.replace("valkey", "redis")) as client:
        for id, data in chunks:
            client.rpush(f"baton:1:log:default/{id}", data)
        client.hset(f"baton:1:lease:default/{id}", mapping={"holder": "gone", "model": "hermes"})
        client.zadd("baton:1:leases", {f"default/{id}": 0})
        yield valkey.url


def test_version_1_gives_the_same_numbered_events_and_its_job_is_finished(location, monkeypatch):
    monkeypatch.setattr(jobs, "CLAIM_SECONDS", 0.02)
    finished, begun = json.loads((VERSION_1 / "events.json").read_text())
    with closing(Server({"hermes": cards.hermes()}, store=StoreSettings(location=location))) as server:
        rest = cards.ids('lo"}}\n</tool_call>', cards.hermes())
        server.gateway.script = lambda request: [*map(Token, rest), Token(cards.EOS), End(Outcome.STOP)]
        first, second = (f"/v1/responses/{events[0]['response']['id']}" for events in (finished, begun))
        assert send(server, f"{first}?stream=true").events == finished
        events = send(server, f"{second}?stream=true").events
        assert events[: len(begun)] == begun
        assert json.loads(events[-1]["response"]["output"][-1]["arguments"]) == {"city": "Oslo"}
        assert len(send(server, f"{second}/input_items").json["data"]) == 4
