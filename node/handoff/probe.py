"""Tries the link to another rank: whether its handoff socket can be reached, and how fast its cache can be pulled."""

import math
from collections.abc import Callable
from typing import NamedTuple

import zmq
from msgspec import structs

from adapter.addresses import address_of
from adapter.auth import Keys
from adapter.handoff import AskTrial, Chunk, Hello, Shard, Trial
from adapter.messages import Source
from node.handoff.fetches import Outcome
from node.handoff.store import Store
from node.handoff.transports.caller import Caller
from node.settings import Transport

PROBE_SECONDS = 2.0
_ROUNDS = 4  # the best counts, since the first ones open connections and fault pages in
_ROUND_SECONDS = 0.25  # on a slow link, a round has only as many pages as take about this long
_FIRST_ROUND_BYTES = 2**20


class Speed(NamedTuple):
    bytes_per_second: float  # of whole pages, however either rank is sharded
    transport: str


Measure = Callable[[str, bool], Speed | None]  # takes a sender's handoff address, and whether that is encrypted
Pull = Callable[[Source, Chunk, list[int]], Outcome]  # copies a chunk into these pages, on all of the rank's workers


def probe(host: str, port: str, keys: Keys | None, transport: Transport = "auto") -> bool:
    """Two ranks that would move KV by NIXL must also manage a read through it."""
    try:
        with Caller(address_of(host, int(port)), keys, PROBE_SECONDS) as caller:
            greeting, _ = caller.ask(Hello(), Hello)
        if transport != "nixl" or greeting.beacon is None:
            return True
        from node.handoff.transports.nixl import reads_beacon

        return reads_beacon(greeting.beacon, PROBE_SECONDS)
    except (ValueError, OSError, zmq.ZMQError):
        return False


def trial_of(store: Store, shards: list[Shard], rank_id: str, page_bytes: int) -> Trial:
    """The trial pages that all of a rank's workers have. The worker with the largest shard has the fewest."""
    count = len(store.trial_pages) * store.page_bytes_of(store.shard) // max(map(store.page_bytes_of, shards))
    pages = [page * store.shard.ways.holders for page in store.trial_pages[:count]]  # those of the first holder
    return Trial(rank_id, store.boot_id, page_bytes, Chunk("", blocks=pages, shards=shards))


def measure(address: str, keys: Keys | None, own: Trial, pull: Pull) -> Speed | None:
    """Pulls a peer's trial pages into our own, as a handoff would. None if the peer has none, or the copy fails."""
    try:
        with Caller(address, keys, PROBE_SECONDS) as caller:
            theirs, _ = caller.ask(AskTrial(), Trial)
    except (ValueError, OSError, zmq.ZMQError):
        return None
    most = min(len(own.chunk.blocks), len(theirs.chunk.blocks))
    if not most or theirs.page_bytes != own.page_bytes:
        return None
    source, speeds = Source("", theirs.rank_id, theirs.boot_id, address, keys is not None), []
    size = float(_FIRST_ROUND_BYTES)
    for _ in range(_ROUNDS):
        count = min(most, math.ceil(size / own.page_bytes))
        chunk = structs.replace(theirs.chunk, blocks=theirs.chunk.blocks[:count])
        transport, seconds = pull(source, chunk, own.chunk.blocks[:count])
        if transport is None:
            return None
        speeds.append(Speed(count * own.page_bytes / seconds, transport))
        size = _ROUND_SECONDS * speeds[-1].bytes_per_second
    return max(speeds)
