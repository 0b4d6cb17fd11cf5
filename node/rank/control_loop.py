"""A rank's control thread: it serves the control socket, ticks the core, and sends the engine heartbeats."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import zmq

from adapter.auth import Keys
from adapter.card import Card
from adapter.lora import Lora
from adapter.messages import (
    Command,
    ConnectRdma,
    Dispatch,
    ExpandPicture,
    GetCard,
    GetImage,
    GetMetrics,
    GetPayload,
    LoadLora,
    Peer,
    PutImage,
    Reply,
    ResetPrefixCache,
    Source,
    UnloadLora,
)
from adapter.picture_files import MAX_PIXELS
from adapter.server import Server
from adapter.vision import Expansion, PictureFormat
from metrics.exposition import render
from metrics.payload import PayloadGauges
from node.handoff.probe import Measure, probe
from node.process.child import Channel
from node.process.messages import Drain, Heartbeat, ToRank
from node.rank.boot.loaded import Expand
from node.rank.image_store import ImageStore
from node.rank.locked_core import LockedCore
from node.rank.lora_loader import LoraLoader
from node.rank.watchdog import Watchdog
from node.settings import Transport

TICK_SECONDS = 0.25
LAST_WRITES_SECONDS = 2.0  # for a rank that is told to stop, to finish its files; the engine waits a little longer


class ControlLoop:
    def __init__(
        self,
        locked: LockedCore,
        server: Server[Command],
        engine: Channel[ToRank],
        card: Card,
        watchdog: Watchdog,
        keys: Keys | None,
        measure: Measure,
        transport: Transport = "auto",
        loras: LoraLoader | None = None,
        expand: Expand | None = None,
    ) -> None:
        self._locked, self._server, self._engine, self._card, self._watchdog = locked, server, engine, card, watchdog
        self._probe = partial(probe, keys=keys, transport=transport)
        self._probers = ThreadPoolExecutor(4, "probe")
        self._measure = measure
        self._measurer = ThreadPoolExecutor(1, "measure")  # two trials at once would slow each other
        self._loras, self._expand = loras, expand
        self._images = ImageStore()
        self._next_tick = 0.0
        self._exit_by: float | None = None
        with locked.acquire() as (core, _):
            self._registry = core.scheduler.metrics.registry
            self._registry.register(PayloadGauges("baton_rank", lambda: [self._payload]))
            self._payload = core.payload()

    def run(self) -> None:
        """Returns when the rank is to exit."""
        poller = zmq.Poller()
        for watched in (self._server.socket, self._locked.replies.fd, self._engine.fileno()):
            poller.register(watched, zmq.POLLIN)
        while not self._is_to_exit():
            ready = dict(poller.poll(math.ceil(1000 * min(self._locked.push_interval or TICK_SECONDS, TICK_SECONDS))))
            if self._server.socket in ready:
                for peer, command in self._server.receive():
                    self._answer(peer, command)
            if self._engine.fileno() in ready:
                self._on_engine_message(self._engine.receive())
            if time.monotonic() >= self._next_tick:
                self._tick()
            elif not ready:
                with self._locked.acquire(wake=False):
                    pass  # releasing the lock pushes any changed payload
            for peer, reply in self._locked.replies.take():
                self._server.send(peer, reply)
        self._server.close()

    def _answer(self, peer: Peer, command: Command) -> None:
        task_id = command.task_id
        match command:
            case Dispatch():
                with self._locked.acquire() as (core, now):
                    core.on_dispatch(peer, command, now)
                    while core.to_probe:
                        self._measurer.submit(self._measure_link, core.to_probe.pop(0))
                    if self._loras:
                        self._loras.page_in(core)
            case GetPayload() if command.claim:
                with self._locked.acquire() as (core, now):
                    core.on_claim(peer, task_id, command.claim, now)
            case GetPayload() | GetMetrics():
                with self._locked.acquire(wake=False) as (core, _):
                    self._payload = core.payload()
                result = self._payload if isinstance(command, GetPayload) else render(self._registry)
                self._server.send(peer, Reply(task_id, result))
            case ResetPrefixCache():
                with self._locked.acquire() as (core, _):
                    core.on_reset(peer, command)
            case LoadLora() if self._loras:
                self._loras.load(peer, command)
            case UnloadLora() if self._loras:
                with self._locked.acquire(wake=False) as (core, _):
                    self._loras.apply(core, Lora(command.name, revision=command.revision))
                self._locked.replies.put([(peer, Reply(task_id, True))])
            case LoadLora() | UnloadLora():
                self._server.send(peer, Reply(task_id, error="This rank has no room for LoRA adapters."))
            case ConnectRdma():
                self._probers.submit(self._connect, peer, command)
            case ExpandPicture(_, width, height) if self._expand and width * height <= MAX_PIXELS:
                self._expand((width, height)).add_done_callback(partial(self._on_expanded, peer, task_id))
            case ExpandPicture():
                self._server.send(peer, Reply(task_id, error="This rank takes no such picture."))
            case GetCard():
                self._server.send(peer, Reply(task_id, card=self._card))
            case PutImage():
                self._server.send(peer, Reply(task_id, self._images.put(command.image, self._locked.now)))
            case GetImage():
                image = self._images.get(command.key)
                self._server.send(peer, Reply(task_id, image, None if image else "no such image"))

    def _connect(self, peer: Peer, command: ConnectRdma) -> None:
        ports = command.rdma_ports if isinstance(command.rdma_ports, list) else str(command.rdma_ports).split(",")
        success = all(self._probe(command.ip, str(port).strip()) for port in ports)
        self._locked.replies.put([(peer, Reply(command.task_id, {"task_id": command.task_id, "success": success}))])

    def _on_expanded(self, peer: Peer, task_id: str, future: Future[tuple[PictureFormat, Expansion]]) -> None:
        error = future.exception()
        reply = Reply(task_id, error=str(error)[:300]) if error else Reply(task_id, expansion=future.result())
        self._locked.replies.put([(peer, reply)])

    def _measure_link(self, source: Source) -> None:
        speed = self._measure(source.address, source.encrypted)
        with self._locked.acquire(wake=False) as (core, now):
            core.probed(source, speed, now)

    def _on_engine_message(self, message: ToRank | None) -> None:
        with self._locked.acquire() as (core, _):
            core.drain()
            if not isinstance(message, Drain):
                core.evict()
                self._exit_by = time.monotonic() + LAST_WRITES_SECONDS * (message is not None)

    def _is_to_exit(self) -> bool:
        if self._exit_by is None:
            return False
        with self._locked.acquire(wake=False) as (core, _):
            return time.monotonic() >= self._exit_by or not (core.tiers and core.tiers.is_writing)

    def _tick(self) -> None:
        with self._locked.acquire() as (core, now):
            self._next_tick = time.monotonic() + TICK_SECONDS
            core.tick(now)
            core.step_is_hung = self._watchdog.is_hung(self._locked.step_began, core.scheduler.predicted_seconds(), now)
            heartbeat = Heartbeat(core.is_drained, core.stuck_because)
        self._images.expire(now)
        self._engine.send(heartbeat)
