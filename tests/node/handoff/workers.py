"""Ranks that are only caches and transfer workers, on real sockets. Run as a module, it is a sender."""

import os
import queue
import secrets
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zmq
from msgspec import structs

from adapter.auth import Keys
from adapter.handoff import AskTrial, Chunk, Fetch, TransferRequest
from adapter.messages import Source
from adapter.server import Server
from adapter.sockets import listen
from adapter.wire import Decoder, encode
from node.cache.kv_cache import reorder
from node.cache.layout import Cache, CacheLayout, KvShape
from node.handoff import cache_memory
from node.handoff.cache_memory import CacheMemory
from node.handoff.probe import trial_of
from node.handoff.transfer_worker import TransferWorker
from node.settings import ModelSettings, RankSettings, Sharding
from node.text.layers.part import Part
from tests.node.handoff.extras import needs
from tests.node.handoff.simulated_driver import SimulatedDriver

PATIENCE = 60  # seconds; only a failing test waits this long
BLOCKS, LAYERS, HEADS, CELL = 6, 3, 2, 1024
PAGE = LAYERS * HEADS * CELL
SECRET = "a secret of some length"
KEYS = Keys(SECRET)
# By kind of rank: its --transport, the transport that two of them report, and where its cache is.
KINDS = {
    "shm": ("auto", "shm", "cpu"),
    "plain": ("tcp", "tcp", "cpu"),
    "tls": ("tcp", "tcp", "cpu"),
    "zmq": ("tcp", "tcp", "cpu"),  # it offers no stream port
    "nixl": ("nixl", "nixl", "cpu"),
    "simulated gpu": ("auto", "cuda_ipc", "simulated"),
    "simulated gpu, tcp": ("tcp", "tcp", "simulated"),
    "gpu": ("auto", "cuda_ipc", "cuda:0"),
    "gpu, tcp": ("tcp", "tcp", "cuda:0"),
    "gpu, nixl": ("nixl", "nixl", "cuda:0"),
    "second gpu": ("auto", "cuda_ipc", "cuda:1"),
}


def prepare(kind, monkeypatch):
    """Returns the simulated driver, if this kind has one."""
    for name in ("HOST_TRIAL_BYTES", "GPU_TRIAL_BYTES"):
        monkeypatch.setattr(cache_memory, name, 4 * PAGE)
    if "nixl" in kind:
        needs("nixl")
        monkeypatch.setitem(os.environ, "UCX_TLS", "tcp,cuda_copy" if "gpu" in kind else "tcp")
        monkeypatch.setitem(os.environ, "UCX_NET_DEVICES", "lo")
    return SimulatedDriver(monkeypatch) if "simulated" in kind else None


def layout_of(layers, heads, order):
    return CacheLayout([KvShape(heads, 16)] * layers, torch.bfloat16, ModelSettings(), 64, order)


def in_order(cells, source, target):
    return reorder(torch.from_numpy(cells), layout_of(1, 1, source).sections[0], source, target).numpy()


class Worker:
    def __init__(self, rank, part):
        transport, _, device = KINDS[rank.kind]
        listener = listen("127.0.0.1", 0)
        settings = RankSettings(transport=transport, secret=SECRET, handoff_encryption=rank.encrypted)
        boot = SimpleNamespace(boot_id=rank.boot_id, host="127.0.0.1", handoff_port=listener.getsockname()[1])
        boot.group = None
        boot.settings, boot.spec = settings, SimpleNamespace(device=device.replace("simulated", "cpu"))
        memory = CacheMemory(boot)
        memory._on_gpu = device != "cpu"
        cache = self.filled_cache(rank, part, boot.spec.device, memory.allocate)
        if cache.pages.is_cuda:
            torch.cuda.synchronize(cache.device)  # copies don't wait for the default stream
        self.store = memory.store(cache, cache.layout.cells)
        self.shard = self.store.shard
        if rank.kind == "zmq":
            self.shard = structs.replace(self.shard, access=structs.replace(self.shard.access, stream_port=0))
        self._rank, self._server = rank, Server(listener.detach(), KEYS if rank.encrypted else None, TransferRequest)
        self.transfer_worker = TransferWorker(self._server, self.store, rank.key, KEYS, settings)
        self._running = True
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def filled_cache(self, rank, part, device, allocate):
        layers, heads = part.layers(LAYERS), part.kv_heads(HEADS)
        self.index = np.s_[:, layers.start : layers.stop, heads.start : heads.stop]
        layout = layout_of(LAYERS, HEADS, rank.order).share(dict.fromkeys(layers, (heads,)))
        cache = Cache(layout, BLOCKS, device, allocate)
        self._pages = cache.pages.copy_(torch.from_numpy(rank.before[self.index].reshape(BLOCKS, -1)))
        return cache

    @property
    def cache(self):
        return self._pages.cpu().numpy().reshape(BLOCKS, *self.shard.cells.shape, CELL)

    def _serve(self):
        while self._running:
            if self._server.socket.poll(10, zmq.POLLIN):
                for peer, request in self._server.receive():
                    if isinstance(request, AskTrial):
                        self._server.send(peer, self._rank.trial())
                    else:
                        self.transfer_worker.serve(peer, request)
        self._server.close()

    def close(self):
        self._running = False
        self._thread.join()
        self.store.listener.shutdown(socket.SHUT_RDWR)
        self.store.listener.close()


class Rank:
    worker = Worker

    def __init__(self, kind, order="tiled", **sharding):
        self.kind, self.order, self.encrypted = kind, order, kind in ("shm", "tls", "zmq", "nixl")
        self.boot_id, self.key = secrets.token_hex(6), secrets.token_bytes(16)
        self.before = np.random.default_rng().integers(0, 256, (BLOCKS, LAYERS, HEADS, CELL), np.uint8)
        sharding = Sharding(**sharding)
        self.workers = [self.worker(self, Part(sharding, number)) for number in range(sharding.workers)]
        self.address = f"tcp://127.0.0.1:{self.workers[0].shard.port}"
        self.source = Source("task", "0", self.boot_id, self.address, self.encrypted)

    def chunk(self, blocks):
        lead, shards = self.workers[0], [each.shard for each in self.workers]
        return lead.store.offer(Chunk("task", 0, blocks, shards=shards, ticket=lead.transfer_worker.ticket))

    def trial(self):
        return trial_of(self.workers[0].store, [each.shard for each in self.workers], "0", PAGE)

    def reports(self, source, chunk, into):
        fetch, done = Fetch(self.key, 1, source, chunk, into), queue.Queue()
        for worker in self.workers:
            worker.transfer_worker.fetch(fetch, done.put)
        return [done.get(timeout=PATIENCE) for _ in self.workers]

    def fetch(self, sender, chunk, into):
        """The transports that the workers used."""
        return {fetched.transport for fetched in self.reports(sender.source, chunk, into)}

    def holds(self, whole):
        return all(np.array_equal(worker.cache, whole[worker.index]) for worker in self.workers)

    def close(self):
        for worker in self.workers:
            worker.close()


@contextmanager
def sender_process(kind):
    """Gives a chunk of its block 0, and that block's bytes."""
    command = [sys.executable, "-m", __name__, kind]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[3]) as process:
        try:
            line = next(line for line in process.stdout if line.startswith(b"sender "))
            source, chunk, block = Decoder(tuple[Source, Chunk, bytes])(bytes.fromhex(line[7:].decode()))
            yield SimpleNamespace(process=process, source=source, chunk=chunk, block=block)
        finally:
            process.kill()


if __name__ == "__main__":
    prepare(sys.argv[1], pytest.MonkeyPatch())
    rank = Rank(sys.argv[1])
    print("sender", encode((rank.source, rank.chunk([0]), rank.before[0].tobytes())).hex(), flush=True)
