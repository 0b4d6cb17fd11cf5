"""Allocates a worker's cache where other workers can read it."""

import mmap

import torch

from adapter.handoff import Cells, Shard
from adapter.payload import Segment
from node.cache import memory
from node.cache.layout import Cache
from node.handoff.pages import Pages
from node.handoff.store import Store
from node.process.messages import Boot
from node.settings import StartupError


class CacheMemory:
    def __init__(self, boot: Boot) -> None:
        self._boot = boot
        self._segment: Segment | None = None

    def allocate(self, size: int) -> torch.Tensor:
        boot = self._boot
        if boot.spec.device != "cpu":
            return torch.empty(size, dtype=torch.uint8, device=boot.spec.device)
        buffer, segment = memory.create(size, boot.boot_id)
        self._segment = None if boot.settings.transport == "tcp" else segment
        pages = torch.frombuffer(buffer, dtype=torch.uint8)
        if boot.settings.model.commit_cache:
            pages[:: mmap.PAGESIZE] = 0
        return pages

    def store(self, cache: Cache, cells: Cells) -> Store:
        boot, agent = self._boot, None
        if boot.settings.transport == "nixl":
            try:
                from node.handoff.nixl_agent import Agent, confine

                confine(boot.host)
                agent = Agent(cache.pages)
            except (ImportError, OSError) as error:
                raise StartupError(f"Can't use --transport nixl: {error}. Install Baton's nixl extra.") from None
        shard = Shard(cells, boot.settings.advertise_host, boot.handoff_port, self._segment, nixl=agent is not None)
        return Store(Pages(cache.pages), len(cache.pages), shard, agent)
