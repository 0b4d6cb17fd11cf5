"""A rank's core, with a cost model in place of its threads and its device."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from msgspec import structs

from adapter.addresses import address_of, split_address
from adapter.card import Card
from adapter.handoff import Chunk, Pending, Pull, Release, Verdict
from adapter.messages import Dispatch, GetCard, GetPayload, Reply, Source
from baton.virtual.tiers import Pages, VirtualDisk, VirtualTiers
from baton.virtual.world import Process, World
from node.handoff.state import Copy, SendAnswer, SendAsk
from node.rank.core import RankCore
from node.scheduling.scheduler import Scheduler
from node.settings import TierSettings
from node.text.scheduler import TextScheduler
from node.tiers.state import Tiers
from node.tiers.tier import BATCH_BYTES, Geometry

CONTROL_PORT, HANDOFF_PORT = 1, 2
TICK_SECONDS = 0.25
PREPARE_SECONDS = 0.005
TRANSPORT = "virtual"


class Hangup:
    """What a router's socket reports when a rank's process has died."""


class Device(Protocol):
    """Stands for a model and its cache."""

    @property
    def chunk_bytes(self) -> int:
        """The size of chunk that its link allows, or 0 for the smallest."""

    def seconds(self, step: Any) -> float: ...

    def run(self, step: Any) -> list[Any]: ...

    def copy_seconds(self, blocks: int) -> float: ...

    def copy(self, source: Any, blocks: list[int], into: list[int]) -> None:
        """Reads the source device's blocks as they are now, as shared memory and RDMA do."""


class VirtualRank(Process):
    def __init__(
        self, world: World, scheduler: Scheduler[Any, Any, Any], card: Card, device: Device, depth: int = 1
    ) -> None:
        """`depth` steps may be in flight at once, as with overlap scheduling."""
        super().__init__(world, address_of(scheduler.identity.rank_id, CONTROL_PORT), TICK_SECONDS)
        self.core, self.scheduler, self.device = RankCore(scheduler), scheduler, device
        self.copies: deque[Copy] = deque()
        self.on_step: Callable[[Any, float], None] = lambda step, seconds: None  # as each ends
        self._card, self._depth = card, depth
        self._routers: set[str] = set()
        self._push_pending = False
        self.tiers: VirtualTiers | None = None

    def add_tiers(
        self, settings: TierSettings, cache: Pages, disk: VirtualDisk, host_speed: float, batch_bytes: int = BATCH_BYTES
    ) -> None:
        """For a text rank, before its first event."""
        assert isinstance(self.scheduler, TextScheduler)
        self.core.tiers = Tiers(self.scheduler, settings, Geometry(self.scheduler.identity, batch_bytes))
        self.tiers = VirtualTiers(self, self.core.tiers, cache, disk, host_speed)

    def kill(self) -> None:
        for router in sorted(self._routers) if self.alive else ():
            self.world.send(self.address, router, Hangup())
        super().kill()

    def tick(self) -> None:
        self.core.tick(self.now)

    def receive(self, sender: str, message: object, data: Any) -> None:
        peer = (sender.encode(),)
        match message:
            case GetPayload() if message.claim:
                self._routers.add(sender)
                self.core.on_claim(peer, message.task_id, message.claim, self.now)
            case Dispatch():
                self.core.on_dispatch(peer, message, self.now)
            case GetCard():
                self.world.send(self.address, sender, Reply(message.task_id, card=self._card))
            case Pull() | Release():
                self.core.handoff.on_ask(peer, message, self.now)
            case Chunk() | Pending() | Verdict():
                self.core.handoff.on_answer(message, data, self.now)

    def flush(self) -> None:
        scheduler, handoff = self.scheduler, self.core.handoff
        while len(scheduler.in_flight) < self._depth and scheduler.schedule():
            self._launch()
        for (router,), reply in self.core.flush(self.now):
            self.world.send(self.address, router.decode(), reply)
        effects, handoff.effects = handoff.effects, []
        for effect in effects:
            match effect:
                case SendAsk():
                    host, _ = split_address(effect.source.address)
                    if isinstance(ask := effect.ask, Pull):
                        ask = structs.replace(ask, inline=False, chunk_bytes=self.device.chunk_bytes)
                    self.world.send(self.address, address_of(host, CONTROL_PORT), ask)
                case SendAnswer():
                    self.world.send(self.address, effect.peer[0].decode(), effect.answer, self.device)
                case Copy():
                    self.copies.append(effect)
                    if len(self.copies) == 1:
                        self._begin_copy()
        if self.tiers:
            self.tiers.flush()
        while self.core.to_probe:
            self._probe(self.core.to_probe.pop())
        while scheduler.to_prepare:
            self.after(PREPARE_SECONDS, partial(scheduler.prepared, scheduler.to_prepare.pop(), None))
        while scheduler.loras.to_page_in:
            self.after(PREPARE_SECONDS, partial(self.core.paged_in, scheduler.loras.to_page_in.pop(), None))
        scheduler.to_release.clear()
        if not self._push_pending and (interval := self.core.push_interval):
            self._push_pending = True
            self.after(interval, self._push)

    def _push(self) -> None:
        """The `flush` that follows every event does the pushing."""
        self._push_pending = False

    def _probe(self, source: Source) -> None:
        """A trial copy of one page."""
        seconds = self.device.copy_seconds(1)
        measured = self.scheduler.identity.block_bytes / seconds, TRANSPORT
        self.after(
            self.world.occupy_link(source.rank_id, seconds), lambda: self.core.probed(source, measured, self.now)
        )

    def _launch(self) -> None:
        """For the step that has just been scheduled."""
        if len(self.scheduler.in_flight) == 1:
            self._begin_step()

    def _begin_step(self) -> None:
        seconds = self.device.seconds(self.scheduler.in_flight[0])
        self.after(seconds, partial(self._end_step, seconds))

    def _end_step(self, seconds: float) -> None:
        self._complete_step(seconds)
        if self.scheduler.in_flight:
            self._begin_step()

    def _complete_step(self, seconds: float) -> None:
        step = self.scheduler.in_flight[0]
        self.on_step(step, seconds)
        try:
            results = self.device.run(step)
        except MemoryError as error:
            self.scheduler.fail(step, repr(error))
        else:
            self.scheduler.complete(step, results, seconds)

    def _begin_copy(self) -> None:
        copy = self.copies[0]
        seconds = self.world.occupy_link(copy.incoming.source.rank_id, self.device.copy_seconds(len(copy.into)))
        self.after(seconds, partial(self._end_copy, seconds))

    def _end_copy(self, seconds: float) -> None:
        copy = self.copies.popleft()
        self.device.copy(copy.data, copy.chunk.blocks, copy.into)
        self.core.handoff.copied(copy, TRANSPORT, self.now, seconds)
        if self.copies:
            self._begin_copy()
