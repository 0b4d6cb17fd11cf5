"""The shared store: a Valkey or Redis server. Each call is one Lua script, and goes by the server's clock.

Under the prefix `baton:1:`, whose number is this layout's version, and with ENTRY for TENANT/ID:

    log:ENTRY     list    its chunks
    lease:ENTRY   hash    `holder` and `model`, while it is open
    leases        sorted  the open entries, by when their leases lapse
    ages:TENANT   sorted  the tenant's entries, by when they expire
    sizes:TENANT  hash    their sizes, and under the empty name their total
    ids:TENANT    sorted  their ids, in the order of their bytes; earlier releases neither add nor remove any
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from router.store.entries import LEASE_SECONDS, DatabaseError, Key, Lease

_PRELUDE = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local function name(kind, rest) return 'baton:1:' .. kind .. (rest and ':' .. rest or '') end
local function tenant_of(entry) return string.match(entry, '^[^/]*') end
local function id_of(entry) return string.match(entry, '/(.*)') end
local function exists(entry) return redis.call('EXISTS', name('log', entry)) == 1 end

local function put(entry, place, chunk)
    local old = place >= 0 and redis.call('LINDEX', name('log', entry), place)
    if old then redis.call('LSET', name('log', entry), place, chunk)
    else redis.call('RPUSH', name('log', entry), chunk) end
    local growth = #chunk - #(old or '')
    redis.call('HINCRBY', name('sizes', tenant_of(entry)), entry, growth)
    redis.call('HINCRBY', name('sizes', tenant_of(entry)), '', growth)
end

local function close(entry)
    redis.call('DEL', name('lease', entry))
    redis.call('ZREM', name('leases'), entry)
end

local function drop(entry)
    -- A server that is out of memory runs a script only if its first write frees some.
    local count = redis.call('DEL', name('log', entry))
    local sizes = name('sizes', tenant_of(entry))
    local size = redis.call('HGET', sizes, entry)
    if size then
        redis.call('HINCRBY', sizes, '', '-' .. size)
        redis.call('HDEL', sizes, entry)
    end
    redis.call('ZREM', name('ages', tenant_of(entry)), entry)
    redis.call('ZREM', name('ids', tenant_of(entry)), id_of(entry))
    close(entry)
    return count
end
"""

_CREATE = """
local entry, holder, model, lease_seconds, seconds, cap = unpack(ARGV, 1, 6)
local ages, sizes = name('ages', tenant_of(entry)), name('sizes', tenant_of(entry))
local ids = name('ids', tenant_of(entry))
for _, expired in ipairs(redis.call('ZRANGEBYSCORE', ages, 0, now, 'LIMIT', 0, 256)) do drop(expired) end

local excess, dropped, place = (redis.call('HGET', sizes, '') or 0) - cap, {}, 0
for i = 7, #ARGV do excess = excess + #ARGV[i] end
while excess > 0 do
    local oldest = redis.call('ZRANGE', ages, place, place)[1]
    if not oldest then return 0 end
    if redis.call('EXISTS', name('lease', oldest)) == 0 then
        excess = excess - (redis.call('HGET', sizes, oldest) or 0)
        table.insert(dropped, oldest)
    end
    place = place + 1
end
for _, oldest in ipairs(dropped) do drop(oldest) end

for i = 7, #ARGV do put(entry, -1, ARGV[i]) end
redis.call('ZADD', ids, 0, id_of(entry))
redis.call('ZADD', ages, now + seconds, entry)
if holder ~= '' then
    redis.call('HSET', name('lease', entry), 'holder', holder, 'model', model)
    redis.call('ZADD', name('leases'), now + lease_seconds, entry)
end
local lifetime = math.ceil(seconds * 1000)
for _, key in ipairs({name('lease', entry), ages, sizes, ids, name('log', entry)}) do
    if redis.call('PTTL', key) < lifetime then redis.call('PEXPIRE', key, lifetime) end
end
return 1
"""

_READ = "return exists(ARGV[1]) and redis.call('LRANGE', name('log', ARGV[1]), ARGV[2], ARGV[3]) or nil"

_IDS = """
local tenant, command, from, to, limit = unpack(ARGV)
local ids, found = name('ids', tenant), {}
while #found < tonumber(limit) do
    local id = redis.call(command, ids, '(' .. from, '(' .. to, 'LIMIT', 0, 1)[1]
    if not id then break end
    if exists(tenant .. '/' .. id) then table.insert(found, id) else drop(tenant .. '/' .. id) end
    from = id
end
return found
"""

_WRITE = """
local entry, holder, lease_seconds = unpack(ARGV, 1, 3)
local current = redis.call('HGET', name('lease', entry), 'holder')
if not current or (holder ~= '' and holder ~= current) or not exists(entry) then return 0 end
for i = 4, #ARGV, 2 do put(entry, tonumber(ARGV[i]), ARGV[i + 1]) end
if lease_seconds == '' then close(entry) else redis.call('ZADD', name('leases'), now + lease_seconds, entry) end
return 1
"""

_CLAIM = """
local holder, lease_seconds, limit = unpack(ARGV, 1, 3)
local served, claimed = {}, {}
for i = 4, #ARGV do served[ARGV[i]] = true end
for _, entry in ipairs(redis.call('ZRANGEBYSCORE', name('leases'), 0, now)) do
    if #claimed == tonumber(limit) then break end
    local model = redis.call('HGET', name('lease', entry), 'model')
    if not model or not exists(entry) then
        drop(entry)
    elseif served[model] then
        redis.call('HSET', name('lease', entry), 'holder', holder)
        redis.call('ZADD', name('leases'), now + lease_seconds, entry)
        table.insert(claimed, entry)
    end
end
return claimed
"""

_DELETE = "return drop(ARGV[1])"


class Valkey:
    def __init__(self, url: str) -> None:
        """Raises `ValueError` for a bad URL. Connects on first use."""
        # A retry could append a chunk twice.
        pool = BlockingConnectionPool.from_url(url, max_connections=16, retry=Retry(NoBackoff(), 0))
        try:
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (TypeError, RedisError) as error:
            raise ValueError("unknown option") from error
        self._client = Redis.from_pool(pool)
        sources = _CREATE, _READ, _IDS, _WRITE, _CLAIM, _DELETE
        self._scripts = {source: self._client.register_script(_PRELUDE + source) for source in sources}

    async def create(self, key: Key, chunks: Sequence[bytes], lease: Lease | None, seconds: float, cap: int) -> bool:
        held = (lease.holder, lease.model) if lease else ("", "")
        return bool(await self._run(_CREATE, _entry(key), *held, LEASE_SECONDS, seconds, cap, *chunks))

    async def read(self, key: Key, start: int, stop: int | None) -> list[bytes] | None:
        chunks: list[bytes] | None = await self._run(_READ, _entry(key), int(start), (stop or 0) - 1)
        return chunks

    async def ids(self, tenant: str, above: str, below: str, descending: bool, limit: int) -> list[str]:
        walk = ("ZREVRANGEBYLEX", below, above) if descending else ("ZRANGEBYLEX", above, below)
        return [id.decode() for id in await self._run(_IDS, tenant, *walk, limit)]

    async def write(
        self, key: Key, holder: str | None, chunks: Mapping[int, bytes], lease_seconds: float | None
    ) -> bool:
        renewal = "" if lease_seconds is None else lease_seconds
        placed: list[int | bytes] = [each for place, chunk in chunks.items() for each in (int(place), chunk)]
        return bool(await self._run(_WRITE, _entry(key), holder or "", renewal, *placed))

    async def claim(self, holder: str, models: Collection[str], limit: int) -> list[Key]:
        entries = await self._run(_CLAIM, holder, LEASE_SECONDS, limit, *models)
        return [Key(*entry.decode().split("/", 1)) for entry in entries]

    async def delete(self, key: Key) -> bool:
        return bool(await self._run(_DELETE, _entry(key)))

    async def close(self) -> None:
        await self._client.aclose()

    async def _run(self, source: str, *args: str | bytes | float) -> Any:
        try:
            return await self._scripts[source](args=args)
        except (RedisError, OSError) as error:
            raise DatabaseError(str(error)) from error


def _entry(key: Key) -> str:
    return f"{key.tenant}/{key.id}"  # a tenant's name has no slash
