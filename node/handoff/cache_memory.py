"""Allocates a worker's cache where other workers can read it, and opens the ways to it."""

import logging
import mmap
import socket
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from adapter.auth import is_loopback
from adapter.handoff import Access, Cells, Shard
from adapter.payload import Segment
from adapter.sockets import listen
from node.cache import memory
from node.cache.layout import Cache
from node.handoff import gpu_memory
from node.handoff.pages import DevicePages, HostPages
from node.handoff.spans import describe
from node.handoff.store import Store
from node.process.listeners import bind
from node.process.machine import rdma_ports
from node.process.messages import Boot
from node.settings import StartupError

if TYPE_CHECKING:
    from node.handoff.nixl_agent import Agent

log = logging.getLogger("baton.handoff")

# After the cache come pages for trials: enough that bandwidth counts for more than latency.
HOST_TRIAL_BYTES, GPU_TRIAL_BYTES = 16 * 2**20, 64 * 2**20


class CacheMemory:
    def __init__(self, boot: Boot) -> None:
        self._boot, self._on_gpu = boot, boot.spec.device != "cpu"
        self._memory = torch.empty(0)  # the cache, and then the trial pages
        self._cache_bytes = 0
        self._segment: Segment | None = None

    def allocate(self, size: int) -> Tensor:
        self._memory, segment = self._on_device(size) if self._on_gpu else self._on_host(size)
        self._segment = None if self._boot.settings.transport == "tcp" else segment
        self._cache_bytes = size
        return self._memory[:size]

    def _on_host(self, size: int) -> tuple[Tensor, Segment | None]:
        buffer, segment = memory.create(size + HOST_TRIAL_BYTES, self._boot.boot_id)
        tensor = torch.frombuffer(buffer, dtype=torch.uint8)
        if self._boot.settings.model.commit_cache:
            tensor[: size : mmap.PAGESIZE] = 0
        return tensor, segment

    def _on_device(self, size: int) -> tuple[Tensor, Segment | None]:
        device = torch.device(self._boot.spec.device)
        try:
            tensor, segment = gpu_memory.create(size + GPU_TRIAL_BYTES, device, self._boot.boot_id)
        except OSError as error:
            raise StartupError(
                f"Can't allocate a KV cache of {size / 2**20:,.0f} MiB on {device}: {error}. "
                "Lower --gpu-memory-utilization or --kv-blocks."
            ) from None
        tensor[size:].zero_()
        torch.cuda.synchronize(device)
        return tensor, segment

    def store(self, cache: Cache, cells: Cells | None) -> Store:
        """`cells` are the worker's rectangle of each page, if its share is one."""
        share, cells = (None, cells) if cells else (describe(cache.layout), Cells((0, 1), (0, 1)))
        boot, layout = self._boot, cache.layout
        trial = range(self._cache_bytes // layout.page_bytes, len(self._memory) // layout.page_bytes)
        rows = self._memory[: trial.stop * layout.page_bytes].view(trial.stop, -1)
        pages = DevicePages(rows, cells) if self._on_gpu else HostPages(rows, cells)
        agent, listener = self._agent(rows, trial), self._listen()
        access = Access(
            order=layout.order,
            segment=None if self._on_gpu else self._segment,
            gpu_segment=self._segment if self._on_gpu else None,
            nixl=agent is not None,
            stream_port=listener.getsockname()[1],
            trial_page=trial.start if trial else None,
            spans=True,
            share=share,
            holder=boot.settings.sharding.holder_of(boot.group.worker) if boot.group else 0,
            holders=boot.settings.sharding.holders,
        )
        shard = Shard.of(cells, boot.settings.advertise_host, boot.handoff_port, access)
        return Store(boot.boot_id, pages, trial, layout, shard, listener, agent)

    def _listen(self) -> socket.socket:
        """On the first of --stream-ports that no other worker has taken."""
        *others, last = self._boot.settings.stream_ports or (0,)
        for port in others:
            with suppress(OSError):
                return listen(self._boot.host, port)
        return bind(self._boot.host, last, "--stream-ports")

    def _agent(self, rows: Tensor, trial: range) -> "Agent | None":
        required = self._boot.settings.transport == "nixl"
        if not required and not self._nixl_suits():
            return None
        try:
            from node.handoff.nixl_agent import Agent, confine

            confine(self._boot.host)
            return Agent(rows, len(trial))
        except (ImportError, OSError) as error:
            if required:
                raise StartupError(f"Can't use --transport nixl: {error}. Install Baton's nixl extra.") from None
            log.warning("handoffs between hosts go through main memory, since NIXL can't start: %s", error)
            return None

    def _nixl_suits(self) -> bool:
        """Whether --transport auto takes NIXL. It can't encrypt, so it never stands in for a link that does."""
        settings = self._boot.settings
        if settings.transport != "auto" or not self._on_gpu or is_loopback(self._boot.host) or not find_spec("nixl"):
            return False
        if not rdma_ports():  # over TCP it has no known edge on Baton's streams, and its port has no guard
            return False
        if settings.encrypts_handoffs:
            log.info("NIXL is installed but unused, since it can't encrypt; --handoff-encryption off allows it")
        return not settings.encrypts_handoffs
