"""Reads the cache of a peer on the same host straight from its GPU."""

from collections.abc import Sequence

from adapter.handoff import Cells
from adapter.payload import Segment
from node.cache import memory
from node.handoff.gpu_memory import Mapping
from node.handoff.pages import STAGED_BYTES, DevicePages
from node.handoff.spans import Spans
from node.handoff.transports.transport import Transport


class CudaIpc(Transport):
    name = "cuda_ipc"

    def __init__(self, ours: DevicePages, theirs: Cells, segment: Segment, boot_id: str) -> None:
        self._ours, self._theirs, self._segment, self._boot_id = ours, theirs, segment, boot_id
        with ours.copying():
            self._mapping = Mapping(segment, boot_id, ours.tensor.device)
        cache, page_bytes = self._mapping.tensor, theirs.count * ours.cell_bytes
        self._rows = cache[: len(cache) // page_bytes * page_bytes].view(-1, page_bytes)

    def read(self, pages: Sequence[int], into: Sequence[int], ticket: bytes) -> None:
        if max(pages) >= len(self._rows):  # on the GPU, a bad index would end this rank
            raise ValueError(f"the sender has no block {max(pages)}")
        self._ours.copy_from(self._rows, self._theirs, pages, into)

    def read_spans(self, sources: Spans, targets: Spans, ticket: bytes) -> None:
        sources.check(len(peer := self._mapping.tensor))
        with self._ours.copying():
            for some in sources.pieces(STAGED_BYTES, len(sources.sizes)):
                self._ours.scatter_spans(targets.pick(some), self._ours.gather_spans(sources.pick(some), peer))

    def is_stale(self, idle_seconds: float) -> bool:
        """Mapping a cache is slow, so it stays mapped while the peer lives. Then its successor needs the memory."""
        return not memory.exists(self._segment, self._boot_id)

    def close(self) -> None:
        self._mapping.close()
