"""A worker inside a Ray actor. Everything that it takes or gives is msgpack."""

import socket
import threading
from multiprocessing.connection import Connection
from typing import Any

import ray
from msgspec import Struct

from adapter.auth import is_loopback
from adapter.wire import Decoder, encode
from node.engine.launchers.launcher import Listener, WorkerSite
from node.engine.weight_checksum import WeightChecksum, needs_checksum
from node.process.child import Channel
from node.process.listeners import bind
from node.process.machine import survey
from node.process.messages import Failed, ToRank
from node.rank import worker
from node.settings import NodeSettings, StartupError, WorkerSpec
from node.weights.locate import locate_with_draft

EXIT_DELAY_SECONDS = 1.0  # a failed worker waits this long, so that Ray can carry the cause to the engine


class Handshake(Struct, frozen=True):
    settings: NodeSettings
    spec: WorkerSpec  # without `memory`, which the actor measures on its own host
    lead: bool
    handoff_port: int
    engine_ip: str  # as Ray knows it


class Actor:
    """Ray must run this actor's calls concurrently, since `receive` blocks."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._connection: Connection[Any, Any] = Connection(ours.detach())
        self._channel = Channel[ToRank](theirs.detach(), ToRank)

    def info(self, handshake: bytes) -> bytes:
        """Returns (WorkerSite, None) and starts the worker, which waits for its Boot; or returns (None, Failed)."""
        try:
            site = _site(Decoder[Handshake](Handshake)(handshake))
        except StartupError as error:
            return encode((None, Failed(str(error))))
        args = self._channel, EXIT_DELAY_SECONDS
        threading.Thread(target=worker.run, args=args, name="worker", daemon=True).start()
        return encode((site, None))

    def send(self, message: bytes) -> None:
        self._connection.send_bytes(message)

    def receive(self) -> bytes:
        return self._connection.recv_bytes()


def _site(handshake: Handshake) -> WorkerSite:
    settings, host = handshake.settings, ray.util.get_node_ip_address()
    advertise_host: str | None = host
    if is_loopback(settings.host):
        if host != handshake.engine_ip:
            raise StartupError(
                f"Ray put this worker on {host}, but the ranks may listen only on {settings.host}. "
                "Give a --host that other hosts can reach, and a --cluster-secret."
            )
        host, advertise_host = settings.host, settings.rank.advertise_host

    def listener(port: int = 0) -> Listener:
        listening = bind(host, port, "--handoff-ports")
        made = Listener.of(listening)
        listening.detach()  # ZMQ or torch takes it over
        return made

    leads = {name: listener() for name in ("control", "calls", "rendezvous") if handshake.lead}
    checkpoint = locate_with_draft(settings)
    checks = handshake.lead and needs_checksum(settings.rank, handshake.spec)  # this host's files, not the engine's
    return WorkerSite(
        spec=_spec(handshake.spec, settings),
        folder=str(checkpoint.folder),
        draft_folder=str(checkpoint.draft.folder) if checkpoint.draft else None,
        checksum=WeightChecksum(checkpoint).read() if checks else "",
        host=host,
        advertise_host=advertise_host,
        group_host=host,
        handoff=listener(handshake.handoff_port),
        **leads,
    )


def _spec(asked: WorkerSpec, settings: NodeSettings) -> WorkerSpec:
    machine = survey([asked.device])
    if asked.device == "cpu":
        memory = machine.memory * settings.cpu_memory_utilization * min(1, asked.threads / machine.quota)
    else:  # Ray hides all but the GPU that it assigned
        memory = machine.gpus[0] * settings.gpu_memory_utilization
    return WorkerSpec(role=asked.role, device=asked.device, threads=asked.threads, memory=int(memory))
