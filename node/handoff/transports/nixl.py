"""The NIXL transport: a worker reads straight from another's registered cache into its own."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import nixl  # type: ignore[import-untyped]
import numpy as np
import torch
from numpy.typing import NDArray

from adapter.handoff import Exposed, Shard
from node.handoff.nixl_agent import BEACON, ERRORS, Agent, as_os_errors, segment_kind
from node.handoff.pieces import runs
from node.handoff.store import Destination

_abandoned: list[object] = []  # probes whose reads never ended, and may yet write to their buffers


class Nixl:
    name = "nixl"

    def __init__(self, agent: Agent, peer: Exposed) -> None:
        self._agent, self._peer = agent, peer
        with as_os_errors():
            self._peer_name = agent.native.loadRemoteMD(peer.metadata)

    def read(self, shard: Shard, blocks: Sequence[int], destination: Destination) -> None:
        store = destination.store
        sources, targets, sizes = np.array(runs(shard.cells, store.shard.cells, store.cell_bytes)).T
        stride = shard.cells.count * store.cell_bytes
        if (max(blocks) + 1) * stride > self._peer.size:
            raise ValueError(f"the sender has no block {max(blocks)}")
        sources = np.add.outer(np.array(blocks) * stride, sources)  # [blocks, runs]
        self.move(sources, np.add.outer(np.array(destination.blocks) * store.block_bytes, targets), sizes)

    def move(self, sources: NDArray[Any], targets: NDArray[Any], sizes: NDArray[Any], timeout: float = np.inf) -> bool:
        """Reads between byte offsets. A read can't be cancelled, so it may still write after this returns False."""
        native = self._agent.native
        if (gpu := self._agent.exposed.gpu) is not None:
            torch.cuda.set_device(gpu)  # UCX uses the calling thread's context
        ours, theirs = _describe(self._agent.exposed, targets, sizes), _describe(self._peer, sources, sizes)
        with as_os_errors():
            request = native.createXferReq(nixl.NIXL_READ, ours, theirs, self._peer_name, b"", [])
            began = time.monotonic()
            try:
                status = native.postXferReq(request, b"")
                while status == nixl.NIXL_IN_PROG:  # NIXL has nothing to block on
                    if (waited := time.monotonic() - began) > timeout:
                        return False
                    time.sleep(min(waited / 4, 0.01))
                    status = native.getXferStatus(request)
            except ERRORS:
                # Other parts of the read may still be in flight after one fails. Closing the connection ends them.
                with suppress(*ERRORS):
                    native.releaseXferReq(request)
                self.close()
                raise
            native.releaseXferReq(request)
        return True

    def close(self) -> None:
        with suppress(*ERRORS):  # NIXL may already have dropped a dead peer
            self._agent.native.invalidateRemoteMD(self._peer_name)


def _describe(memory: Exposed, offsets: NDArray[Any], sizes: NDArray[Any]) -> Any:
    table = np.stack(np.broadcast_arrays(offsets + memory.address, sizes, memory.gpu or 0), axis=-1)
    return nixl.nixlXferDList(segment_kind(memory.gpu), table.reshape(-1, 3).astype(np.uint64))


def reads_beacon(beacon: Exposed, timeout: float) -> bool:
    """Tests NIXL with a new agent, so that opening and closing its connection can't disturb a handoff."""
    destination, start = torch.zeros(1, len(BEACON), dtype=torch.uint8), np.zeros(1, np.int64)
    transport = Nixl(Agent(destination), beacon)
    if not transport.move(start, start, np.array([len(BEACON)]), timeout):
        _abandoned.append(transport)
        return False
    transport.close()
    return bool(destination.numpy().tobytes() == BEACON)
