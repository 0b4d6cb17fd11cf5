"""The NIXL transport: a worker reads straight from another's registered cache into its own."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import nixl  # type: ignore[import-untyped]
import numpy as np
import torch
from numpy.typing import NDArray

from adapter.auth import Keys
from adapter.handoff import NO_TICKET, Cells, Expose, Exposed
from node.handoff.nixl_agent import BEACON, ERRORS, Agent, as_os_errors, segment_kind
from node.handoff.pages import Pages
from node.handoff.pieces import runs
from node.handoff.spans import Spans
from node.handoff.transports.caller import Caller
from node.handoff.transports.transport import Transport

TRIAL_SECONDS = 2.0
_abandoned: list[object] = []  # probes whose reads never ended, and may yet write to their buffers


class Nixl(Transport):
    name = "nixl"

    def __init__(self, agent: Agent, ours: Pages, theirs: Cells, address: str, keys: Keys | None) -> None:
        """`address` is the handoff socket of the sender's worker."""
        self._agent, self._ours, self._theirs, self._address, self._keys = agent, ours, theirs, address, keys
        self._peers: dict[bytes, _Peer] = {}  # by ticket: the cache, and the trial pages

    def read(self, pages: Sequence[int], into: Sequence[int], ticket: bytes) -> None:
        peer, ours = self._peer(ticket), self._ours
        sources, targets, sizes = np.array(runs(self._theirs, ours.cells, ours.cell_bytes)).T
        stride = self._theirs.count * ours.cell_bytes
        if (max(pages) + 1) * stride > peer.memory.size:
            raise ValueError(f"the sender has no block {max(pages)}")
        sources = np.add.outer(np.array(pages) * stride, sources)  # [pages, runs]
        peer.read(sources, np.add.outer(np.array(into) * ours.page_bytes, targets), sizes, np.inf)

    def read_spans(self, sources: Spans, targets: Spans, ticket: bytes, timeout: float = np.inf) -> None:
        sources.check((peer := self._peer(ticket)).memory.size)
        if not peer.read(sources.starts, targets.starts, sources.sizes, timeout):
            raise TimeoutError(f"a read has not ended in {timeout:g} s")

    def try_read(self, trial_page: int, page_bytes: int, into: int) -> None:
        """Raises unless a read between the two workers' trial pages works. There it does no harm if it lands late."""
        starts = np.array([[trial_page * page_bytes], [into * self._ours.page_bytes]])
        sizes = np.array([min(page_bytes, self._ours.page_bytes)])
        self.read_spans(Spans(starts[0], sizes), Spans(starts[1], sizes), NO_TICKET, TRIAL_SECONDS)

    def _peer(self, ticket: bytes) -> "_Peer":
        if ticket not in self._peers:
            with Caller(self._address, self._keys) as caller:
                self._peers[ticket] = _Peer(self._agent, caller.ask(Expose(ticket), Exposed)[0])
        return self._peers[ticket]

    def close(self) -> None:
        while self._peers:
            self._peers.popitem()[1].close()


class _Peer:
    """Another agent's memory."""

    def __init__(self, agent: Agent, memory: Exposed) -> None:
        self._agent, self.memory = agent, memory
        agent.use_gpu()
        with as_os_errors():
            self._name = agent.native.loadRemoteMD(memory.metadata)

    def read(self, sources: NDArray[Any], targets: NDArray[Any], sizes: NDArray[Any], timeout: float) -> bool:
        """Reads between byte offsets. A read can't be cancelled, so it may still write after this returns False."""
        native = self._agent.native
        self._agent.use_gpu()
        ours, theirs = _describe(self._agent.exposed, targets, sizes), _describe(self.memory, sources, sizes)
        with as_os_errors():
            request = native.createXferReq(nixl.NIXL_READ, ours, theirs, self._name, b"", [])
            began = time.monotonic()
            try:
                status = native.postXferReq(request, b"")
                while status == nixl.NIXL_IN_PROG:  # NIXL has nothing to block on
                    if (waited := time.monotonic() - began) > timeout:
                        return False
                    time.sleep(min(waited / 32, 0.01))  # so the end is seen about 3% late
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
            self._agent.native.invalidateRemoteMD(self._name)


def _describe(memory: Exposed, offsets: NDArray[Any], sizes: NDArray[Any]) -> Any:
    table = np.stack(np.broadcast_arrays(offsets + memory.address, sizes, memory.gpu or 0), axis=-1)
    return nixl.nixlXferDList(segment_kind(memory.gpu), table.reshape(-1, 3).astype(np.uint64))


def reads_beacon(beacon: Exposed, timeout: float) -> bool:
    """Tests NIXL with a new agent, so that opening and closing its connection can't disturb a handoff."""
    destination, start = torch.zeros(1, len(BEACON), dtype=torch.uint8), np.zeros(1, np.int64)
    peer = _Peer(Agent(destination), beacon)
    if not peer.read(start, start, np.array([len(BEACON)]), timeout):
        _abandoned.append(peer)
        return False
    peer.close()
    return bool(destination.numpy().tobytes() == BEACON)
