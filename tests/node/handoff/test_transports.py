"""One suite for shared memory, TCP and NIXL: workers' caches, their transfer workers and real sockets."""

import os
import queue
import secrets
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import zmq
from msgspec import structs

from adapter.auth import Keys
from adapter.handoff import Cells, Chunk, Expose, Exposed, Fetch, Fetched, Read, Served, Shard, TransferRequest
from adapter.messages import Source
from adapter.server import Server
from adapter.sockets import listen
from adapter.wire import Decoder, encode
from node.cache import memory
from node.handoff.pages import Pages
from node.handoff.probe import probe
from node.handoff.store import Store
from node.handoff.transfer_worker import TransferWorker
from node.handoff.transports.caller import Caller
from node.settings import Sharding
from node.text.layers.part import Part
from tests.node.handoff.extras import needs
from tests.processes import PATIENCE, until
from tests.system.calls import later

BLOCKS, LAYERS, HEADS, CELL = 6, 3, 2, 512
KEYS = Keys("a secret of some length")


class Worker:
    def __init__(self, rank, part, transport):
        layers, heads = part.layers(LAYERS), part.kv_heads(HEADS)
        cells = Cells((layers.start, layers.stop), (heads.start, heads.stop))
        self.index = np.s_[:, layers.start : layers.stop, heads.start : heads.stop]
        buffer, segment = memory.create(BLOCKS * cells.count * CELL, rank.boot_id)
        tensor, agent = torch.frombuffer(buffer, dtype=torch.uint8).view(BLOCKS, -1), None
        self.cache = tensor.numpy().reshape(BLOCKS, len(layers), len(heads), CELL)
        self.cache[:] = rank.before[self.index]
        if transport == "nixl":
            from node.handoff.transports.nixl import Agent

            agent = Agent(tensor)
        listener = listen("127.0.0.1", 0)
        self.shard = Shard(cells, None, listener.getsockname()[1], segment, nixl=agent is not None)
        self._server = Server(listener.detach(), KEYS, TransferRequest)
        store, choice = Store(Pages(tensor), BLOCKS, self.shard, agent), transport.replace("shm", "auto")
        self.transfer_worker = TransferWorker(self._server, store, rank.key, KEYS, choice)
        self._running = True
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def _serve(self):
        while self._running:
            if self._server.socket.poll(20, zmq.POLLIN):
                for peer, request in self._server.receive():
                    self.transfer_worker.serve(peer, request)
        self._server.close()

    def close(self):
        self._running = False
        self._thread.join()


class Rank:
    def __init__(self, transport, **sharding):
        self.boot_id, self.key = secrets.token_hex(6), secrets.token_bytes(16)
        self.before = np.random.default_rng().integers(0, 256, (BLOCKS, LAYERS, HEADS, CELL), np.uint8)
        sharding = Sharding(**sharding)
        self.workers = [Worker(self, Part(sharding, number), transport) for number in range(sharding.workers)]
        self.address = f"tcp://127.0.0.1:{self.workers[0].shard.port}"

    def chunk(self, blocks):
        shards, ticket = [each.shard for each in self.workers], self.workers[0].transfer_worker.ticket
        return Chunk("task", 0, blocks, shards=shards, ticket=ticket)

    def fetch(self, sender, chunk, into):
        """The transports that the workers used."""
        source = Source("task", "0", sender.boot_id, sender.address, True)
        fetch, done = Fetch(self.key, 1, source, chunk, into), queue.Queue()
        for worker in self.workers:
            worker.transfer_worker.fetch(fetch, done.put)
        return {done.get(timeout=PATIENCE).transport for _ in self.workers}

    def holds(self, whole):
        return all(np.array_equal(worker.cache, whole[worker.index]) for worker in self.workers)


@pytest.fixture(params=["shm", "tcp", "nixl"])
def transport(request, monkeypatch):
    if request.param == "nixl":
        needs("nixl")
        monkeypatch.setitem(os.environ, "UCX_TLS", "tcp")
        monkeypatch.setitem(os.environ, "UCX_NET_DEVICES", "lo")
    return request.param


@pytest.fixture
def ranks(transport):
    with ExitStack() as stack:

        def start(own=transport, **sharding):
            rank = Rank(own, **sharding)
            for worker in rank.workers:
                stack.callback(worker.close)
            return rank

        yield start


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [({}, {}), ({"tp": 2}, {}), ({}, {"tp": 2, "pp": 2}), ({"pp": 3}, {"pp": 2}), ({"tp": 4}, {"pp": 2})],
    ids=str,
)
def test_each_worker_gets_its_cells_of_the_named_blocks_and_nothing_else(ranks, transport, prefill, decode):
    sender, puller = ranks(**prefill), ranks(**decode)
    assert puller.fetch(sender, sender.chunk([5, 0, 3]), [1, 2, 4]) == {transport}
    expected = puller.before.copy()
    expected[[1, 2, 4]] = sender.before[[5, 0, 3]]
    assert puller.holds(expected) and sender.holds(sender.before)


def test_a_block_that_the_sender_lacks_fails_the_copy_and_not_the_next(ranks, transport):
    sender, puller = ranks(), ranks()
    assert puller.fetch(sender, sender.chunk([BLOCKS]), [0]) == {None}
    assert puller.holds(puller.before)
    assert puller.fetch(sender, sender.chunk([0]), [0]) == {transport}


def test_a_chunk_that_leaves_out_a_worker_is_not_copied(ranks):
    sender, puller = ranks(tp=2), ranks()
    chunk = sender.chunk([0])
    assert puller.fetch(sender, structs.replace(chunk, shards=chunk.shards[:1]), [0]) == {None}
    assert puller.holds(puller.before)


def test_a_sender_without_nixl_is_read_the_usual_way(ranks, transport):
    sender, puller = ranks("shm"), ranks()
    assert puller.fetch(sender, sender.chunk([0]), [0]) == {transport.replace("nixl", "shm")}


def test_a_worker_serves_only_a_ticket_holder_and_fetches_only_for_its_lead(ranks):
    rank = ranks()
    chunk, source = rank.chunk([0]), Source("task", "0", rank.boot_id, rank.address)
    requests = {
        Served: Read(b"a guess", [0], rank.workers[0].shard.cells),
        Exposed: Expose(b"a guess"),
        Fetched: Fetch(chunk.ticket, 1, source, chunk, [1]),
    }
    with Caller(rank.address, KEYS) as caller:
        for kind, request in requests.items():
            with pytest.raises(ValueError, match="turned"):
                caller.ask(request, kind)
    assert rank.holds(rank.before)


def test_a_probe_opens_the_link_that_a_handoff_would_use(ranks, transport):
    worker, choice = ranks().workers[0], transport.replace("shm", "auto")
    assert probe("127.0.0.1", str(worker.shard.port), KEYS, choice)
    if agent := worker.transfer_worker._store.agent:
        agent._beacon.zero_()
        assert not probe("127.0.0.1", str(worker.shard.port), KEYS, choice)


def test_nothing_lands_after_a_copy_from_a_frozen_or_dead_sender_has_ended(ranks, transport, monkeypatch):
    monkeypatch.setattr(Caller.__init__, "__defaults__", (2.0,))
    command, puller = [sys.executable, "-m", __name__, transport], ranks()
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[3]) as process:
        try:
            line = next(line for line in process.stdout if line.startswith(b"sender "))
            boot_id, address, chunk, block = Decoder(tuple[str, str, Chunk, bytes])(bytes.fromhex(line[7:].decode()))
            sender, cache = SimpleNamespace(boot_id=boot_id, address=address), puller.workers[0].cache
            assert puller.fetch(sender, chunk, [0]) == {transport} and cache[0].tobytes() == block

            process.send_signal(signal.SIGSTOP)
            threads = psutil.Process(process.pid).threads()
            until(lambda: all(psutil.Process(each.id).status() == "stopped" for each in threads), "it is frozen")
            ended = later(puller.fetch, sender, chunk, [1])
            if transport == "nixl":  # a NIXL read can't be cancelled, so the copy lasts until the read lands
                over = threading.Event()
                later(lambda: (ended(), over.set()))
                assert not over.wait(1)
            else:
                assert ended() == {"shm" if transport == "shm" else None}
            process.send_signal(signal.SIGCONT)
            used = ended()
            assert puller.fetch(sender, chunk, [2]) == {transport}  # whatever was under way has arrived by now
            assert cache[1].tobytes() == (puller.before[1].tobytes() if None in used else block)
        finally:
            process.kill()
    # A dead sender's memory can still be read. It is the missing verdict that keeps such blocks from use.
    assert puller.fetch(sender, chunk, [3]) == {"shm" if transport == "shm" else None}


if __name__ == "__main__":
    rank = Rank(sys.argv[1])
    print("sender", encode((rank.boot_id, rank.address, rank.chunk([0]), rank.before[0].tobytes())).hex(), flush=True)
