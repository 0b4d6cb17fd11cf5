"""A node's engine: it starts, watches, drains and stops the ranks."""

import asyncio
import secrets
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice

from adapter.addresses import address_of, reachable
from adapter.auth import Keys
from metrics.node import NodeMetrics
from node.engine.launchers.launcher import Launcher
from node.engine.launchers.local import LocalLauncher
from node.engine.speculation import check_speculation
from node.engine.supervisor import Supervisor
from node.engine.weight_checksum import WeightChecksum
from node.engine.worker_specs import plan_ray_workers, plan_workers
from node.process.fork_server import ForkServer
from node.process.listeners import bind, bind_each
from node.process.machine import survey
from node.process.messages import Boot, Preload
from node.settings import NodeSettings, StartupError, WorkerSpec
from node.weights.checkpoint import Checkpoint


class Engine:
    """Owns the ranks' listening sockets, so that a restarted rank keeps its addresses. Always call `stop`."""

    def __init__(self, settings: NodeSettings, checkpoint: Checkpoint) -> None:
        self.settings = settings
        self.model_name = settings.served_name or settings.source
        self.metrics = NodeMetrics()
        self.keys = Keys(settings.rank.secret) if settings.rank.secret else None
        self.draining = False
        self.on_change: Callable[[], None] = lambda: None
        self._changed = asyncio.Event()
        self._supervising: list[asyncio.Task[None]] = []

        check_speculation(settings, checkpoint)
        for flag, extra in (("--launcher", settings.launcher), ("--transport", settings.rank.transport)):
            if extra in ("ray", "nixl") and not find_spec(extra):
                raise StartupError(f"{flag} {extra} needs an extra. In Baton's folder, run: pip install '.[{extra}]'")
        if settings.launcher == "ray":
            from node.engine.launchers.ray import connect

            specs = plan_ray_workers(settings, checkpoint, gpus=connect(settings.ray_address))
        else:
            specs = plan_workers(settings, checkpoint, survey(settings.devices))
        control = bind_each(settings.host, settings.control_ports, len(specs), "--control-ports")
        self._listeners = list(control)
        self.control_ports: list[int] = [listener.getsockname()[1] for listener in control]
        handoff_ports = iter(_handoff_ports(settings, specs))
        self._forks = ForkServer(Preload(str(checkpoint.folder), settings.rank)) if _worth_forking(specs) else None
        self._checksum = WeightChecksum(checkpoint)
        node_id = secrets.token_hex(3)
        self.ranks = [
            Supervisor(
                Boot(
                    rank_id=f"{node_id}-{index}",
                    model_name=self.model_name,
                    folder=str(checkpoint.folder),
                    spec=spec,
                    settings=settings.rank,
                    host=settings.host,
                    sibling_ports=self.control_ports[:index] + self.control_ports[index + 1 :],
                    draft_folder=str(checkpoint.draft.folder) if checkpoint.draft else None,
                ),
                self._launcher(control[index], list(islice(handoff_ports, 1 + len(spec.followers)))),
                self.metrics,
                self._notify,
            )
            for index, spec in enumerate(specs)
        ]

    def _launcher(self, control: socket.socket, handoff_ports: list[int]) -> Launcher:
        if self.settings.launcher == "ray":
            from node.engine.launchers.ray import RayLauncher

            return RayLauncher(self.settings, control, handoff_ports)
        handoffs = [bind(self.settings.host, port, "--handoff-ports") for port in handoff_ports]
        self._listeners += handoffs
        return LocalLauncher(control, handoffs, self._forks, self._checksum)

    @property
    def addresses(self) -> list[str]:
        """Where this host reaches the ranks' control sockets."""
        return [address_of(reachable(self.settings.host), port) for port in self.control_ports]

    def _notify(self) -> None:
        self._changed.set()
        self.on_change()

    async def start(self) -> None:
        """Returns once every rank is warm. Raises StartupError if a rank dies first."""

        async def start(rank: Supervisor) -> None:
            await rank.start()
            self._supervising.append(asyncio.create_task(rank.supervise()))

        try:
            async with asyncio.TaskGroup() as group:
                for rank in self.ranks:
                    group.create_task(start(rank))
        except ExceptionGroup as errors:  # not `except*`, which before Python 3.11.4 wraps what is raised in it
            if all(isinstance(each, StartupError) for each in errors.exceptions):
                raise errors.exceptions[0] from None
            raise

    async def drain(self, elapsed: float = 0.0) -> None:
        """Stops admission, and waits until the ranks are idle or the rest of the grace period is over."""
        self.draining = True
        for rank in self.ranks:
            rank.drain()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.settings.grace_period - elapsed):
                # All ranks must be idle for two heartbeats in a row: a busy rank may yet hand off to an idle one.
                while any(rank.up and rank.drained_heartbeats < 2 for rank in self.ranks):
                    self._changed.clear()
                    await self._changed.wait()

    async def stop(self) -> None:
        for task in self._supervising:
            task.cancel()
        await asyncio.gather(*(rank.stop() for rank in self.ranks))
        if self._forks:
            self._forks.close()
        for listener in self._listeners:
            listener.close()


def _worth_forking(specs: list[WorkerSpec]) -> bool:
    """A lone worker has nobody to share with. CUDA doesn't survive a fork, and some imports start it."""
    workers = [worker for spec in specs for worker in (spec, *spec.followers)]
    return sys.platform == "linux" and len(workers) > 1 and all(worker.device == "cpu" for worker in workers)


def _handoff_ports(settings: NodeSettings, specs: list[WorkerSpec]) -> tuple[int, ...]:
    ports, workers = settings.handoff_ports, sum(1 + len(spec.followers) for spec in specs)
    if ports and len(ports) < workers:
        whose = "ranks" if workers == len(specs) else "workers"
        raise StartupError(f"--handoff-ports lists {len(ports)} of the {workers} ports that {workers} {whose} need.")
    return ports or (0,) * workers
