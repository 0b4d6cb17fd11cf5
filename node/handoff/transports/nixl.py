"""The NIXL transport: a worker reads straight from another's registered cache into its own."""

import logging
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nixl  # type: ignore[import-untyped]
import numpy as np
import torch
from numpy.typing import NDArray

from adapter.handoff import Exposed, Shard
from node.handoff.pieces import runs
from node.process.machine import interface_of

if TYPE_CHECKING:
    from node.handoff.store import Landing

BEACON = b"a baton's beacon"
_ERRORS = tuple(kind for name, kind in vars(nixl).items() if name.startswith("nixl") and name.endswith("Error"))
_IDLE_MICROSECONDS = 100_000  # how long the progress thread may sleep; traffic wakes it
_abandoned: list[object] = []  # probes whose reads never ended, and may yet write to their buffers


def confine(host: str) -> None:
    """UCX listens on every interface unless told which. Call this before the first agent is made."""
    logging.getLogger("nixl").setLevel(logging.WARNING)
    if interface := interface_of(host):
        ports = [] if interface == "lo" else Path("/sys/class/infiniband").glob("*/ports/*")
        rdma = [f"{port.parent.parent.name}:{port.name}" for port in ports]
        os.environ.setdefault("UCX_NET_DEVICES", ",".join([interface, *rdma]))


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except _ERRORS as error:
        raise OSError(f"NIXL: {error}") from None


class Agent:
    """Registers `memory`, which is [blocks, block bytes]. Any thread may use it."""

    def __init__(self, memory: torch.Tensor) -> None:
        # Not `nixl_agent`, which has no setting to keep its progress thread from spinning on a whole core.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._memory, self._beacon = memory, torch.tensor(list(BEACON), dtype=torch.uint8)
        with _as_os_errors():
            self.native = nixl.nixlAgent(secrets.token_hex(8), config)
            self.native.createBackend("UCX", {})
            self.beacon = self._register(self._beacon)  # first, so that its metadata doesn't open the cache
            self.exposed = self._register(memory)

    def _register(self, memory: torch.Tensor) -> Exposed:
        gpu = None if memory.is_cpu else memory.get_device()
        self.native.registerMem(nixl.nixlRegDList(_kind(gpu), [(memory.data_ptr(), memory.nbytes, gpu or 0, "")]), [])
        return Exposed(self.native.getLocalMD(), memory.data_ptr(), memory.nbytes, gpu)

    def connect(self, peer: Exposed) -> "Nixl":
        return Nixl(self, peer)


class Nixl:
    name = "nixl"

    def __init__(self, agent: Agent, peer: Exposed) -> None:
        self._agent, self._peer = agent, peer
        with _as_os_errors():
            self._peer_name = agent.native.loadRemoteMD(peer.metadata)

    def read(self, shard: Shard, blocks: Sequence[int], landing: "Landing") -> None:
        store = landing.store
        sources, targets, sizes = np.array(runs(shard.cells, store.shard.cells, store.cell_bytes)).T
        stride = shard.cells.count * store.cell_bytes
        if (max(blocks) + 1) * stride > self._peer.size:
            raise ValueError(f"the sender has no block {max(blocks)}")
        sources = np.add.outer(np.array(blocks) * stride, sources)  # [blocks, runs]
        self.move(sources, np.add.outer(np.array(landing.blocks) * store.block_bytes, targets), sizes)

    def move(self, sources: NDArray[Any], targets: NDArray[Any], sizes: NDArray[Any], patience: float = np.inf) -> bool:
        """Takes offsets into the two memories. A read can't be called back, so after False it may still land."""
        native = self._agent.native
        if (gpu := self._agent.exposed.gpu) is not None:
            torch.cuda.set_device(gpu)  # UCX uses the calling thread's context
        ours, theirs = _describe(self._agent.exposed, targets, sizes), _describe(self._peer, sources, sizes)
        with _as_os_errors():
            request = native.createXferReq(nixl.NIXL_READ, ours, theirs, self._peer_name, b"", [])
            began = time.monotonic()
            try:
                status = native.postXferReq(request, b"")
                while status == nixl.NIXL_IN_PROG:  # NIXL has nothing to block on
                    if (waited := time.monotonic() - began) > patience:
                        return False
                    time.sleep(min(waited / 4, 0.01))
                    status = native.getXferStatus(request)
            except _ERRORS:
                # One failure ends the wait, while other parts may be under way. They end with the connection.
                with suppress(*_ERRORS):
                    native.releaseXferReq(request)
                self.close()
                raise
            native.releaseXferReq(request)
        return True

    def close(self) -> None:
        with suppress(*_ERRORS):  # NIXL forgets a peer that has gone by itself
            self._agent.native.invalidateRemoteMD(self._peer_name)


def _kind(gpu: int | None) -> Any:
    return nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG


def _describe(memory: Exposed, offsets: NDArray[Any], sizes: NDArray[Any]) -> Any:
    table = np.stack(np.broadcast_arrays(offsets + memory.address, sizes, memory.gpu or 0), axis=-1)
    return nixl.nixlXferDList(_kind(memory.gpu), table.reshape(-1, 3).astype(np.uint64))


def reads_beacon(beacon: Exposed, patience: float) -> bool:
    """It takes an agent of its own, whose connection comes and goes without touching a handoff's."""
    landing, start = torch.zeros(1, len(BEACON), dtype=torch.uint8), np.zeros(1, np.int64)
    link = Agent(landing).connect(beacon)
    if not link.move(start, start, np.array([len(BEACON)]), patience):
        _abandoned.append(link)
        return False
    link.close()
    return bool(landing.numpy().tobytes() == BEACON)
