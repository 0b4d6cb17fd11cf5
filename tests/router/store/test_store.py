"""Both kinds of database keep the same promises."""

import asyncio
import sqlite3
from contextlib import closing
from uuid import uuid4

import pytest

from router.errors import ApiError
from router.settings import StoreSettings
from router.store.entries import Key, Lease
from router.store.location import open_database
from router.store.store import Store, StoreDown
from tests.processes import until
from tests.valkey import ValkeyServer


class Blocking:
    """A store whose methods can be called without `await`."""

    def __init__(self, runner, location, **settings):
        self._runner, self._store = runner, Store(StoreSettings(location=location, **settings))

    def __getattr__(self, name):
        return lambda *args: self._runner.run(getattr(self._store, name)(*args))


@pytest.fixture(scope="module")
def valkey(tmp_path_factory):
    with ValkeyServer(tmp_path_factory.mktemp("valkey")) as server:
        yield server


@pytest.fixture
def open_at():
    with asyncio.Runner() as runner:
        stores = []
        yield lambda location, **settings: stores.append(Blocking(runner, location, **settings)) or stores[-1]
        for store in stores:
            store.close()


@pytest.fixture(params=["sqlite", "valkey"])
def open_store(request, tmp_path, open_at):
    location = request.getfixturevalue("valkey").url if request.param == "valkey" else str(tmp_path / "a" / "store")
    return lambda **settings: open_at(location, **settings)


@pytest.fixture
def tenant():
    return uuid4().hex


def test_an_entry_is_seen_by_every_router_and_by_no_other_tenant(open_store, tenant):
    first, second, key = open_store(), open_store(), Key(tenant, "a")
    first.create(key, [b"\x00\xff", b"two"])
    assert (second.read(key), second.read(key, 1), second.read(key, 2)) == ([b"\x00\xff", b"two"], [b"two"], [])
    assert second.read(Key("other", "a")) is None and not second.delete(Key("other", "a"))
    assert second.delete(key) and first.read(key) is None and not first.delete(key)


def test_a_chunk_that_is_replaced_gives_back_its_room(open_store, tenant):
    store, key = open_store(tenant_bytes=100), Key(tenant, "a")
    store.create(key, [b"head", b""], Lease("holder", "model"))
    for size in (90, 10, 80, 6):
        assert store.write(key, "holder", {1: bytes(size), 2: b"tail"})
    assert not store.write(key, "other", {0: b"late"})
    assert (store.read(key), store.read(key, 1, 2)) == ([b"head", bytes(6), b"tail"], [bytes(6)])
    store.create(Key(tenant, "b"), [bytes(86)], Lease("holder", "model"))
    with pytest.raises(ApiError, match="Unfinished"):
        store.create(Key(tenant, "c"), [b"x"])


def test_a_tenants_ids_are_listed_in_either_order_between_two_bounds(open_store, tenant):
    store = open_store()
    for id in ("v2", "r1", "v4", "v1", "v3", "w1"):
        store.create(Key(tenant, id), [b"x"])
    store.create(Key(f"{tenant}-other", "v0"), [b"x"])
    store.delete(Key(tenant, "v3"))
    assert store.ids(tenant, "v", "v~", False, 9) == ["v1", "v2", "v4"]
    assert store.ids(tenant, "v1", "v~", False, 1) == ["v2"]
    assert store.ids(tenant, "v", "v4", True, 9) == ["v2", "v1"]


def test_only_the_latest_holder_of_a_lease_can_write(open_store, tenant):
    store, key, model = open_store(), Key(tenant, "a"), f"{tenant}/model"
    store.create(key, [b"opening"], Lease("first", model))
    assert store.append(key, "first", b"one", 3600) and store.claim("second", [model], 9) == []
    assert store.append(key, "first", b"", 0)
    assert store.claim("second", ["another"], 9) == [] and store.claim("second", [model], 9) == [key]
    assert not store.append(key, "first", b"late") and not store.finish(key, "first", b"late")
    assert store.finish(key, "second", b"two")
    assert not store.append(key, "second", b"late", 0) and not store.finish(key, None, b"late")
    assert store.read(key) == [b"opening", b"one", b"two"] and store.claim("third", [model], 9) == []


def test_anyone_can_end_an_open_entry_once(open_store, tenant):
    store, key = open_store(), Key(tenant, "a")
    store.create(key, [b"opening"], Lease("holder", "model"))
    assert store.finish(key, None, b"cancelled") and not store.append(key, "holder", b"late")
    assert store.read(key) == [b"opening", b"cancelled"]


def test_a_tenant_makes_room_from_its_own_oldest_closed_entries(open_store, tenant):
    store, neighbour = open_store(tenant_bytes=100), Key(f"{tenant}2", "a")
    a, b, c, d, e = (Key(tenant, id) for id in "abcde")
    store.create(neighbour, [bytes(100)])
    store.create(a, [bytes(10)], Lease("holder", "model"))
    store.append(a, "holder", bytes(20))
    for key in (b, c, d):
        store.create(key, [bytes(30)])
    assert [store.read(key) is not None for key in (neighbour, a, b, c, d)] == [True, True, False, True, True]

    for size, status in (71, 429), (101, 400):
        with pytest.raises(ApiError) as refusal:
            store.create(e, [bytes(size)])
        assert refusal.value.status == status and store.read(c)
    store.delete(a)
    store.create(e, [bytes(40)])
    assert store.read(c)


def test_an_entry_expires_and_frees_its_room_even_if_it_is_open(open_store, tenant):
    brief, lasting, key = open_store(seconds=0.05), open_store(tenant_bytes=100), Key(tenant, "a")
    brief.create(key, [bytes(100)], Lease("holder", tenant))
    brief.append(key, "holder", b"", 0)
    until(lambda: brief.read(key) is None, "it has expired")
    assert brief.claim("other", [tenant], 9) == [] and not brief.append(key, "holder", b"late")
    lasting.create(Key(tenant, "b"), [bytes(100)])


def test_the_default_file_is_made_on_first_use_and_is_private(open_at, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    store = open_at(None)
    assert store.claim("holder", ["model"], 1) == [] and not list(tmp_path.iterdir())
    store.create(Key("a", "b"), [b"c"])
    assert (tmp_path / "baton" / "store.sqlite").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("CREATE TABLE chunks (a); PRAGMA user_version = 2", "has version 2"),
        ("CREATE TABLE accounts (a)", "another program's"),
        (None, "not a database"),
    ],
)
def test_a_file_that_it_does_not_understand_is_left_as_it_is(open_at, tmp_path, caplog, script, cause):
    if script:
        with closing(sqlite3.connect(tmp_path / "file")) as db:
            db.executescript(script)
    else:
        (tmp_path / "file").write_text("notes\n" * 100)
    before = (tmp_path / "file").read_bytes()
    with pytest.raises(StoreDown):
        open_at(str(tmp_path / "file")).create(Key("a", "b"), [b"c"])
    assert cause in caplog.text and (tmp_path / "file").read_bytes() == before


def test_a_wrong_password_is_logged_by_its_cause_alone(open_at, valkey, caplog):
    with pytest.raises(StoreDown):
        open_at(f"redis://:hunter2@127.0.0.1:{valkey.port}").read(Key("a", "b"))
    assert "password" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize("form", ["{}/store.sqlite", "sqlite:///{}/store.sqlite", "{}", "~/"])
def test_a_file_may_be_named_in_any_usual_way(open_at, tmp_path, monkeypatch, form):
    monkeypatch.setenv("HOME", str(tmp_path))
    open_at(form.format(tmp_path)).create(Key("a", "b"), [b"c"])
    assert open_at(str(tmp_path / "store.sqlite")).read(Key("a", "b")) == [b"c"]


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("localhost:6379", "needs its scheme"),
        ("postgres://a:hunter2@b", "valkey"),
        ("redis://:hunter2/x@b", "encode"),
        ("valkey://:hunter2@b?ssl=false", "unknown option"),
    ],
)
def test_a_bad_location_is_refused_without_its_password(location, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        open_database(location)
    assert "hunter2" not in str(refusal.value)
