"""Which transport a pair of workers uses."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial

from adapter.addresses import address_of, split_address
from adapter.auth import Keys
from adapter.handoff import Shard
from adapter.messages import Source
from node.cache import memory
from node.handoff.pages import DevicePages
from node.handoff.store import Store
from node.handoff.transports.cuda_ipc import CudaIpc
from node.handoff.transports.host_path import Connection, HostPath
from node.handoff.transports.shared_memory import SharedMemory
from node.handoff.transports.stream import Stream
from node.handoff.transports.transport import Transport
from node.handoff.transports.whole_pages import WholePages
from node.handoff.transports.zmq_reads import ZmqReads
from node.settings import Transport as Choice

log = logging.getLogger("baton.handoff")


Failures = dict[tuple[str, str], float]  # when each way to each host failed
_STREAM = "its stream port"


class Route:
    """The ways from this worker to one of a sender's."""

    def __init__(
        self, source: Source, shard: Shard, store: Store, keys: Keys | None, choice: Choice, failed: Failures
    ) -> None:
        """Finding that a way fails may take seconds, so the routes to all of a sender's workers share `failed`."""
        self._source, self._shard, self._store, self._choice = source, shard, store, choice
        self._host = shard.host or split_address(source.address)[0]
        self._address, self._keys = address_of(self._host, shard.port), keys if source.encrypted else None
        self._failed = failed

    def open(self) -> Transport:
        """The fastest transport that works."""
        shard, store = self._shard, self._store
        if self._choice == "nixl" and store.agent and shard.ways.nixl:
            return self._nixl()
        for way, attempt in self._attempts():
            if (self._host, way) not in self._failed:
                try:
                    return attempt()
                except (ValueError, OSError, ImportError, RuntimeError) as error:  # torch raises the last
                    self._failed[self._host, way] = time.monotonic()
                    named = f"{way}, {shard.ways.stream_port}" if way == _STREAM else way
                    log.warning("can't reach rank %s by %s, so it is slower: %s", self._source.rank_id, named, error)
        return self._tcp(partial(ZmqReads, self._address, self._keys))

    def _attempts(self) -> Iterator[tuple[str, Callable[[], Transport]]]:
        ours, theirs, ways, boot_id = self._store.pages, self._shard.cells, self._shard.ways, self._source.boot_id
        if self._choice != "tcp":
            if ways.gpu_segment and isinstance(ours, DevicePages) and memory.exists(ways.gpu_segment, boot_id):
                yield "CUDA IPC", partial(CudaIpc, ours, theirs, ways.gpu_segment, boot_id)
            if ways.segment and memory.exists(ways.segment, boot_id):
                connect = partial(SharedMemory, theirs, ways.segment, boot_id)
                yield "shared memory", partial(HostPath, "shm", ours, theirs, connect)
            if ways.nixl and self._store.agent:
                yield "NIXL", self._nixl
        if ways.stream_port:
            stream = partial(Stream, self._host, ways.stream_port, boot_id, self._keys)
            yield _STREAM, partial(self._tcp, stream)

    def _tcp(self, connect: Callable[[], Connection]) -> Transport:
        shard = self._shard
        if not shard.ways.spans:
            connect = partial(WholePages, connect, shard.cells, self._store.page_bytes_of(shard))
        return HostPath("tcp", self._store.pages, shard.cells, connect)

    def _nixl(self) -> Transport:
        """Unless NIXL was asked for, a trial read must work first."""
        from node.handoff.transports.nixl import Nixl

        store, trial_page = self._store, self._shard.ways.trial_page
        assert store.agent is not None
        transport = Nixl(store.agent, store.pages, self._shard.cells, self._address, self._keys)
        if self._choice != "nixl":
            if trial_page is None or not store.trial_pages:
                raise ValueError("one of the two has no trial page")
            try:
                transport.try_read(trial_page, store.page_bytes_of(self._shard), store.trial_pages.start)
            except BaseException:
                transport.close()
                raise
        return transport
