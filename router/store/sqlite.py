"""The embedded store: one SQLite file, which any number of routers on a machine may share."""

import asyncio
import json
import sqlite3
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from router.store.entries import END, LEASE_SECONDS, DatabaseError, Key, Lease

T = TypeVar("T")

VERSION = 1
_SCHEMA = (
    """CREATE TABLE entries (
        number INTEGER PRIMARY KEY, tenant TEXT NOT NULL, id TEXT NOT NULL, expires REAL NOT NULL,
        size INTEGER NOT NULL, holder TEXT, model TEXT, leased_until REAL, UNIQUE (tenant, id))""",
    "CREATE INDEX by_age ON entries (tenant, number)",
    "CREATE INDEX by_expiry ON entries (expires)",
    "CREATE INDEX by_lease ON entries (leased_until) WHERE leased_until IS NOT NULL",
    """CREATE TABLE chunks (
        entry INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE, place INTEGER NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (entry, place))""",
    # Each tenant's total, so that no write has to add up all its entries.
    "CREATE TABLE tenants (name TEXT PRIMARY KEY, size INTEGER NOT NULL)",
    """CREATE TRIGGER grown AFTER INSERT ON chunks BEGIN
        UPDATE entries SET size = size + length(new.data) WHERE number = new.entry;
        INSERT INTO tenants SELECT tenant, length(new.data) FROM entries WHERE number = new.entry
            ON CONFLICT (name) DO UPDATE SET size = size + excluded.size; END""",
    """CREATE TRIGGER dropped AFTER DELETE ON entries BEGIN
        UPDATE tenants SET size = size - old.size WHERE name = old.tenant; END""",
    f"PRAGMA user_version = {VERSION}",
)
_FIND = "SELECT number FROM entries WHERE tenant = ? AND id = ? AND expires > ?"
_EXPIRED_AT_ONCE = 256


class Sqlite:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._connection: sqlite3.Connection | None = None

    async def create(self, key: Key, chunks: Sequence[bytes], lease: Lease | None, seconds: float, cap: int) -> bool:
        def create(db: sqlite3.Connection, now: float) -> bool:
            [used] = db.execute("SELECT total(size) FROM tenants WHERE name = ?", [key.tenant]).fetchone()
            excess, dropped = used + sum(map(len, chunks)) - cap, []
            oldest = "SELECT number, size FROM entries WHERE tenant = ? AND holder IS NULL ORDER BY number"
            for number, size in db.execute(oldest, [key.tenant]):
                if excess <= 0:
                    break
                excess -= size
                dropped.append([number])
            if excess > 0:
                return False
            db.executemany("DELETE FROM entries WHERE number = ?", dropped)
            held = (lease.holder, lease.model, now + LEASE_SECONDS) if lease else (None, None, None)
            row = key.tenant, key.id, now + seconds, *held
            number = db.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, 0, ?, ?, ?)", row).lastrowid
            db.executemany("INSERT INTO chunks VALUES (?, ?, ?)", [(number, *each) for each in enumerate(chunks)])
            return True

        return await self._transact(create)

    async def read(self, key: Key, start: int, stop: int | None) -> list[bytes] | None:
        def read(db: sqlite3.Connection, now: float) -> list[bytes] | None:
            if not (row := db.execute(_FIND, [key.tenant, key.id, now]).fetchone()):
                return None
            chunks = "SELECT data FROM chunks WHERE entry = ? AND place >= ? ORDER BY place LIMIT ?"
            return [data for [data] in db.execute(chunks, [*row, start, -1 if stop is None else stop - start])]

        return await self._transact(read, "DEFERRED")

    async def ids(self, tenant: str, above: str, below: str, descending: bool, limit: int) -> list[str]:
        def ids(db: sqlite3.Connection, now: float) -> list[str]:
            between = "SELECT id FROM entries WHERE tenant = ? AND id > ? AND id < ? AND expires > ?"
            ordered = f"{between} ORDER BY id {'DESC' if descending else 'ASC'} LIMIT ?"
            return [id for [id] in db.execute(ordered, [tenant, above, below, now, limit])]

        return await self._transact(ids, "DEFERRED")

    async def write(
        self, key: Key, holder: str | None, chunks: Mapping[int, bytes], lease_seconds: float | None
    ) -> bool:
        def write(db: sqlite3.Connection, now: float) -> bool:
            held = f"{_FIND} AND holder = coalesce(?, holder)"
            if not (row := db.execute(held, [key.tenant, key.id, now, holder]).fetchone()):
                return False
            for place, chunk in chunks.items():
                _put(db, key.tenant, row[0], place, chunk)
            if lease_seconds is None:
                db.execute("UPDATE entries SET holder = NULL, model = NULL, leased_until = NULL WHERE number = ?", row)
            else:
                db.execute("UPDATE entries SET leased_until = ? WHERE number = ?", [now + lease_seconds, *row])
            return True

        return await self._transact(write)

    async def claim(self, holder: str, models: Collection[str], limit: int) -> list[Key]:
        """Routers call this all the time, so it is also when expired entries leave the file."""

        def claim(db: sqlite3.Connection, now: float) -> list[Key]:
            expired = "SELECT number FROM entries WHERE expires <= ? LIMIT ?"
            db.execute(f"DELETE FROM entries WHERE number IN ({expired})", [now, _EXPIRED_AT_ONCE])
            lapsed = """SELECT tenant, id FROM entries WHERE leased_until <= ? AND expires > ?
                AND model IN (SELECT value FROM json_each(?)) ORDER BY leased_until LIMIT ?"""
            rows = db.execute(lapsed, [now, now, json.dumps(list(models)), limit]).fetchall()
            taken = [(holder, now + LEASE_SECONDS, *row) for row in rows]
            db.executemany("UPDATE entries SET holder = ?, leased_until = ? WHERE tenant = ? AND id = ?", taken)
            return [Key(*row) for row in rows]

        return await self._transact(claim) if await self._run(self._path.exists) else []

    async def delete(self, key: Key) -> bool:
        def delete(db: sqlite3.Connection, now: float) -> bool:
            return db.execute(f"DELETE FROM entries WHERE number = ({_FIND})", [key.tenant, key.id, now]).rowcount > 0

        return await self._transact(delete)

    async def close(self) -> None:
        def close() -> None:
            if self._connection:
                self._connection.close()

        await self._run(close)
        self._thread.shutdown()

    async def _transact(self, work: Callable[[sqlite3.Connection, float], T], mode: str = "IMMEDIATE") -> T:
        def transact() -> T:
            self._connection = self._connection or self._connect()
            with self._connection as db:
                db.execute(f"BEGIN {mode}")
                return work(db, time.time())

        return await self._run(transact)

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (sqlite3.Error, OSError) as error:
            raise DatabaseError(f"{self._path}: {error}") from error

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path.touch(mode=0o600)  # it holds people's conversations
        db = sqlite3.connect(self._path, timeout=3, isolation_level=None)
        try:
            self._check_version(db)
            # With these, a commit waits for no disk. It survives the router's death, but perhaps not a power cut.
            for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON"):
                db.execute(f"PRAGMA {pragma}")
        except BaseException:
            db.close()
            raise
        return db

    def _check_version(self, db: sqlite3.Connection) -> None:
        """Makes the tables in an empty file, and leaves any other file as it is."""
        with db:
            db.execute("BEGIN IMMEDIATE")
            [version] = db.execute("PRAGMA user_version").fetchone()
            tables = {name for [name] in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if not tables:
                for statement in _SCHEMA:
                    db.execute(statement)
            elif version > VERSION:
                raise DatabaseError(f"{self._path} has version {version}, and this Baton reads up to {VERSION}")
            elif not version or "chunks" not in tables:
                raise DatabaseError(f"{self._path} is another program's database")


def _put(db: sqlite3.Connection, tenant: str, entry: int, place: int, chunk: bytes) -> None:
    if place == END:
        [place] = db.execute("SELECT max(place) + 1 FROM chunks WHERE entry = ?", [entry]).fetchone()
    elif old := db.execute("SELECT length(data) FROM chunks WHERE entry = ? AND place = ?", [entry, place]).fetchone():
        # The schema's trigger counts only what is added.
        db.execute("UPDATE entries SET size = size - ? WHERE number = ?", [*old, entry])
        db.execute("UPDATE tenants SET size = size - ? WHERE name = ?", [*old, tenant])
    db.execute("INSERT OR REPLACE INTO chunks VALUES (?, ?, ?)", [entry, place, chunk])
