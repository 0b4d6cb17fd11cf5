"""Ranks of any two layouts hand off a cache of mixed shapes, windows and recurrent states."""

from contextlib import ExitStack, closing
from itertools import pairwise

import numpy as np
import pytest
import torch
from msgspec import structs

from adapter.handoff import NO_TICKET, Chunk, Edges, Fetch, ReadSpans, Served, Tail
from node.cache.kv_cache import reorder
from node.cache.layout import Cache, CacheLayout, KvShape
from node.cache.state_cache import StateShape
from node.handoff.assembler import Assembler
from node.handoff.fetcher import Fetcher
from node.handoff.spans import Spans
from node.handoff.transports.caller import Caller
from node.settings import ModelSettings
from tests.node.handoff.workers import KEYS, Rank, Worker, prepare

CONVOLUTION = StateShape(2, 3, 128)  # of 88 channels of keys and 168 of values, which --tp cuts in mid-panel
HYBRID = [KvShape(3, 16, 20), CONVOLUTION, StateShape(3, 8, 24), KvShape(1, 32, latent=16), KvShape(2, 32)] * 3
WINDOWED = [KvShape(2, 16, 20), KvShape(2, 16, 20), KvShape(2, 16)] * 2  # every page is the same grid
BLOCKS = 2  # of each group


class ShareWorker(Worker):
    def filled_cache(self, rank, part, device, allocate):
        whole, needs = CacheLayout(rank.needs, torch.bfloat16, ModelSettings(), 64, rank.order), rank.needs
        layout = whole.share({index: share_of(needs[index], part) for index in part.layers(len(needs))})
        self.own = Cache(layout, BLOCKS * sum(group.pages for group in whole.groups), device, allocate)
        pages = iter(np.random.default_rng(rank.seed).permutation(len(self.own.pages)).tolist())
        self.blocks = [[[next(pages) for _ in range(group.pages)] for _ in range(BLOCKS)] for group in whole.groups]
        for index, block in ((index, block) for index in layout.held for block in range(BLOCKS)):
            values = self.values(rank.seed, index, block)
            if index in layout.states:
                shape = layout.states[index]
                padded = torch.nn.functional.pad(values, (0, 0, 0, -len(values) % shape.columns))
                self.own.states[index].write(self.blocks[-1][block], padded.unflatten(0, (shape.heads, -1)).mT)
            else:
                self.cells(index, block).copy_(values)
        return self.own

    def values(self, seed, index, block):
        """Its share of a layer of the rank with this seed: cells in its own order, or a state's columns."""
        layout, random = self.own.layout, torch.Generator().manual_seed(1000 * seed + 10 * index + block)
        own = [each for run in layout.held[index] for each in run]
        if state := layout.whole.states.get(index):
            return torch.rand(state.heads * state.columns, state.rows, generator=random)[own]
        shape = layout.whole.sections[layout.whole.slots[index][0]]
        cells = torch.randint(256, (shape.kv_heads, shape.cell_bytes), generator=random, dtype=torch.uint8)
        return reorder(cells[own], shape, "standard", layout.order)

    def cells(self, index, block):
        section, layer = self.own.layout.slots[index]
        shape, page = self.own.layout.sections[section], [p for each in self.blocks for p in each[block]][section]
        return self.own.pages[page, : shape.block_bytes].view(shape.layers, shape.kv_heads, -1)[layer]

    def holds(self, seed):
        for index, block in ((index, block) for index in self.own.layout.held for block in range(BLOCKS)):
            values, state = self.values(seed, index, block), self.own.states.get(index)
            found = state.read(self.blocks[-1][block]).mT.flatten(0, 1) if state else self.cells(index, block)
            if not torch.equal(found[: len(values)], values):
                return False
        return True


def share_of(need, part):
    if need == CONVOLUTION and part.sharding.tp > 1:
        return [part.share(88), range(88 + part.share(168).start, 88 + part.share(168).stop)]
    if isinstance(need, KvShape):
        return [part.heads(max(need.kv_heads, 2), need.kv_heads)[1]]
    heads = part.share(need.heads)
    return [range(heads.start * need.columns, heads.stop * need.columns)]


class ShareRank(Rank):
    worker = ShareWorker

    def __init__(self, seed, needs, kind, order, **sharding):
        self.seed, self.needs = seed, needs
        super().__init__(kind, order, **sharding)
        lead, *followers = self.workers
        self.shards = [each.shard for each in self.workers]
        if any(shard.ways.share for shard in self.shards):
            addressed = [(f"tcp://127.0.0.1:{each.shard.port}", each.shard) for each in followers]
            keys, ticket = KEYS if self.encrypted else None, lead.transfer_worker.ticket
            lead.transfer_worker.assembler = Assembler(lead.store, addressed, keys, ticket)

    def lots(self):
        """Five pages at a time, so that most begin and end within a block. Each has its place, its pages and edges."""
        full, *moving = self.workers[0].blocks
        for is_tail, blocks in ((False, full), (True, [block for group in moving for block in group])):
            pages, block_of = [page for block in blocks for page in block], {p: b for b in blocks for p in b}
            for start, end in pairwise([*range(0, len(pages), 5), len(pages)]):
                first, last = pages[start], pages[end - 1]
                before, after = (
                    block_of[first][: block_of[first].index(first)],
                    block_of[last][block_of[last].index(last) + 1 :],
                )
                place = {"tail": Tail(start, 16)} if is_tail else {"start": start}
                yield place, pages[start:end], Edges(tuple(before), tuple(after))

    def chunks(self):
        lead = self.workers[0]
        for place, pages, edges in self.lots():
            ticket, assembler = lead.transfer_worker.ticket, lead.transfer_worker.assembler
            chunk = lead.store.offer(
                Chunk("", blocks=pages, tokens=30, shards=self.shards, ticket=ticket, edges=edges, **place)
            )
            yield assembler.offer(chunk) if assembler else chunk

    def pull(self, sender, chunks):
        used = set()
        for worker in self.workers:
            fetcher = Fetcher(worker.store, KEYS, "nixl" if self.kind == "nixl" else "auto")
            for chunk, (_, into, edges) in zip(chunks, self.lots(), strict=True):
                used.add(fetcher.copy(Fetch(self.key, 1, sender.source, chunk, into, edges)).transport)
            fetcher.reset()
        return used


@pytest.fixture
def pair(monkeypatch):
    with ExitStack() as stack:

        def start(kind, sender, receiver, needs=HYBRID, orders=("tiled", "standard")):
            prepare(kind, monkeypatch)
            layouts = zip((1, 2), orders, (sender, receiver), strict=True)
            return [
                stack.enter_context(closing(ShareRank(seed, needs, kind, order, **each)))
                for seed, order, each in layouts
            ]

        yield start


@pytest.mark.parametrize(
    ("kind", "transport", "sent", "received"),
    [
        ("shm", "shm", {"tp": 2, "pp": 2}, {"tp": 3}),
        ("shm", "shm", {}, {"pp": 4}),
        ("shm", "shm", {"tp": 4}, {}),
        ("tls", "tcp", {"pp": 3}, {"tp": 2}),
        ("zmq", "tcp", {"tp": 3}, {"pp": 2}),
        ("nixl", "nixl", {"tp": 2}, {"pp": 2}),
        ("simulated gpu", "cuda_ipc", {"pp": 2}, {"tp": 2}),
        ("simulated gpu, tcp", "tcp", {"tp": 2}, {"pp": 2}),
    ],
    ids=str,
)
def test_each_worker_gets_its_own_heads_and_states(pair, kind, transport, sent, received):
    sender, receiver = pair(kind, sent, received)
    assert not any(worker.holds(sender.seed) for worker in receiver.workers)
    assert receiver.pull(sender, list(sender.chunks())) == {transport}
    assert all(worker.holds(sender.seed) for worker in receiver.workers)


@pytest.mark.parametrize(("needs", "older"), [(HYBRID, {}), (WINDOWED, {"tp": 2})], ids=["whole", "rectangles"])
def test_an_older_receiver_gets_its_pages_from_the_lead(pair, needs, older):
    sender, receiver = pair("plain", {"tp": 2, "pp": 2}, older, needs, ("standard", "tiled"))
    receiver.pull(sender, [structs.replace(chunk, parts=[], edges=Edges()) for chunk in sender.chunks()])
    assert all(worker.holds(sender.seed) for worker in receiver.workers)


@pytest.mark.parametrize(("needs", "older"), [(HYBRID, {}), (WINDOWED, {"tp": 2})], ids=["whole", "rectangles"])
def test_an_older_sender_is_asked_only_for_whole_pages(pair, monkeypatch, needs, older):
    sender, receiver = pair("plain", older, {"tp": 2, "pp": 2}, needs)
    monkeypatch.delattr("node.handoff.store.Store.read_spans")
    sender.shards = [structs.replace(s, access=structs.replace(s.access, spans=False)) for s in sender.shards]
    receiver.pull(sender, [structs.replace(chunk, edges=Edges()) for chunk in sender.chunks()])
    assert all(worker.holds(sender.seed) for worker in receiver.workers)


def test_bytes_outside_the_cache_or_without_a_ticket_are_refused(pair):
    sender, _ = pair("plain", {"tp": 2}, {})
    ticket = sender.workers[0].transfer_worker.ticket
    bad = [(0, 0), (-64, 64), (2**40, 64), (64, 2**63 - 4), (2, 4)]
    reads = [ReadSpans(ticket, Spans(*np.array(span)[:, None]).encode()) for span in bad]
    good = Spans(np.array([0]), np.array([64])).encode()
    with Caller(sender.address, None) as caller:
        for read in [*reads, ReadSpans(ticket, b""), ReadSpans(ticket, b"odd"), ReadSpans(NO_TICKET, good)]:
            with pytest.raises(ValueError, match="turned a ReadSpans down"):
                caller.ask(read, Served)
        assert len(caller.ask(ReadSpans(ticket, good), Served)[1]) == 64
