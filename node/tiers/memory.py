"""The bytes of a rank's host memory, which its lead holds.

To the handoff it is one more rank: an unsharded one on a CPU. So a save and a load are both pulls, every worker copies
its own share by the transports that it has, and what reaches a file does not depend on how the rank is sharded.
"""

import hmac
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from msgspec import structs

from adapter.addresses import address_of, reachable
from adapter.auth import Keys
from adapter.handoff import AnnexPages, Chunk, Fetch, Tail
from adapter.messages import Source
from node.cache.layout import Cache
from node.handoff.cache_memory import CacheMemory
from node.handoff.fetcher import Fetcher
from node.handoff.fetches import Outcome
from node.handoff.store import Store
from node.handoff.transports.stream_server import StreamServer
from node.process.messages import Boot
from node.settings import Sharding, WorkerSpec
from node.tiers.block_file import Header, Subject
from node.tiers.host import Entry
from node.tiers.jobs import Load, Move, Save

_LOOPBACK = "127.0.0.1"


class HostMemory:
    def __init__(self, boot: Boot, cache: Store, pages: int) -> None:
        """`cache` is the lead's share of the rank's cache."""
        settings, own, layout = boot.settings, _as_its_own_rank(boot), cache.layout.whole
        memory = CacheMemory(own)  # which takes each page when it is first written
        store = memory.store(Cache(layout, pages, "cpu", memory.allocate), layout.cells)
        self._store = replace(store, annex=cache.annex and cache.annex.on_host(pages))
        self._layout, self._rows = layout, store.pages.tensor.numpy()

        keys, encrypted = Keys(settings.secret) if settings.secret else None, settings.encrypts_handoffs
        address = address_of(reachable(boot.host), boot.handoff_port)
        self._cache_source = Source("", boot.rank_id, boot.boot_id, address, encrypted)
        self._source = Source("", f"{boot.rank_id}'s host memory", own.boot_id, address, encrypted)
        self._fetcher = Fetcher(self._store, keys, own.settings.transport, neighbour=cache)
        self._ticket = ticket = secrets.token_bytes(16)  # no worker takes it, so a load never reads a cache instead
        StreamServer(store, keys if encrypted else None, lambda read: hmac.compare_digest(read.ticket, ticket)).start()

    # Between the cache and host memory. These raise OSError, ValueError or RuntimeError.

    def save(self, job: Save, offer: Callable[[Chunk], Chunk]) -> None:
        """`offer` says how to read some pages of the rank's cache."""
        try:
            for group, blocks, stored, pages in _by_group(job):
                chunk = offer(self._chunk(group, blocks, pages))
                if not all(shard.ways.is_plain for shard in chunk.shards):
                    chunk = structs.replace(chunk, parts=chunk.shards)
                self._fetcher.copy(Fetch(b"", 0, self._cache_source, chunk, stored))
        except BaseException:
            self._fetcher.reset()
            raise

    def load(self, job: Load, pull: Callable[[Source, Chunk, list[int]], Outcome]) -> None:
        """`pull` has all the rank's workers copy a chunk into these pages."""
        for group, blocks, stored, pages in _by_group(job):
            chunk = self._store.offer(self._chunk(group, blocks, stored))
            chunk = structs.replace(chunk, shards=[self._store.shard], ticket=self._ticket)
            if not pull(self._source, chunk, pages).transport:
                raise OSError("a worker could not read host memory")

    def _chunk(self, group: int, blocks: int, pages: list[int]) -> Chunk:
        """A copy tells a page's contents from its place in a handoff, so the blocks pass as part of one."""
        before = sum(each.pages for each in self._layout.groups[1:group])
        tail = Tail(blocks * before, checkpoint=0) if group else None
        return Chunk("", blocks=pages, tokens=blocks * self._layout.block_size, tail=tail)

    # For files.

    def pages(self, entry: Entry) -> list[memoryview]:
        return [self._rows[page].data for page in entry.pages]

    def describe(self, entry: Entry, block: Subject) -> tuple[Header, Sequence[memoryview]]:
        annex = self._store.annex and self._store.annex.attach(self._chunk(entry.name.group, 1, entry.pages)).annex
        if not annex:
            return Header(block, self._layout.order), []
        return Header(block, self._layout.order, annex.name, len(annex.data)), [memoryview(annex.data)]

    def adopt(self, entry: Entry, header: Header, annex: bytes) -> None:
        chunk = structs.replace(
            self._chunk(entry.name.group, 1, entry.pages), annex=AnnexPages(header.annex, header.order, annex)
        )
        self._store.adopt(chunk, entry.pages, header.order)


def _as_its_own_rank(boot: Boot) -> Boot:
    """Only the rank's own workers need to reach it."""
    host, dialled = (boot.group.host, boot.group.lead_host) if boot.group else (_LOOPBACK, _LOOPBACK)
    settings = structs.replace(
        boot.settings,
        sharding=Sharding(),
        transport="tcp" if boot.settings.transport == "tcp" else "auto",
        stream_ports=(),
        advertise_host=dialled,
    )
    spec = WorkerSpec(role=boot.spec.role)
    return structs.replace(boot, boot_id=f"{boot.boot_id}-host", spec=spec, settings=settings, host=host, group=None)


def _by_group(job: Move) -> Iterator[tuple[int, int, list[int], list[int]]]:
    """A group, the number of its blocks, and their pages in host memory and in the cache."""
    pairs = sorted(zip(job.entries, job.pages, strict=True), key=lambda pair: pair[0].name.group)
    for group, some in groupby(pairs, key=lambda pair: pair[0].name.group):
        entries, blocks = zip(*some, strict=True)
        stored = [page for entry in entries for page in entry.pages]
        yield group, len(entries), stored, [page for pages in blocks for page in pages]
