"""What a supervisor needs of a launcher, and how workers are told of each other."""

import secrets
import socket
from collections.abc import Callable, Sequence
from typing import Protocol, Self

from msgspec import Struct, structs

from node.process.messages import Boot, ToEngine, WorkerGroup
from node.settings import WorkerSpec


class Worker(Protocol):
    def send(self, message: object, /) -> None: ...

    async def receive(self) -> ToEngine | None:
        """None once it has gone."""

    async def fate(self) -> str:
        """How it ended, once it has failed or gone."""


class Launcher(Protocol):
    """Each rank has its own. The rank's control address outlives its workers."""

    async def launch(self, boot: Boot, progress: Callable[[str], None]) -> Sequence[Worker]:
        """Starts the workers, lead first, and sends each its own version of `boot`. Raises StartupError."""

    async def stop(self, request: object | None) -> None:
        """Gives the lead the `request`, if any, and a moment to exit. Then as `kill`."""

    async def kill(self) -> None:
        """Ends whatever the last `launch` started."""


class Listener(Struct, frozen=True):
    fd: int = -1
    port: int = 0

    @classmethod
    def of(cls, listening: socket.socket) -> Self:
        return cls(listening.fileno(), listening.getsockname()[1])


class WorkerSite(Struct, frozen=True, kw_only=True):
    """What a worker has, on the host where it runs."""

    spec: WorkerSpec
    folder: str
    host: str  # what its handoff socket is bound to
    advertise_host: str | None
    group_host: str  # and its links to the rank's other workers
    handoff: Listener
    control: Listener = Listener()  # these three are the lead's alone
    calls: Listener = Listener()
    rendezvous: Listener = Listener()


def assign(boot: Boot, sites: Sequence[WorkerSite]) -> list[Boot]:
    lead = sites[0]
    group = WorkerGroup(
        key=secrets.token_bytes(16),
        lead_host=lead.group_host,
        calls_port=lead.calls.port,
        rendezvous_port=lead.rendezvous.port,
    )
    boot_id = secrets.token_hex(6)
    return [
        structs.replace(
            boot,
            boot_id=boot_id,
            folder=site.folder,
            spec=site.spec,
            settings=structs.replace(boot.settings, advertise_host=site.advertise_host),
            host=site.host,
            control_fd=site.control.fd,
            handoff_fd=site.handoff.fd,
            handoff_port=site.handoff.port,
            group=structs.replace(
                group, worker=worker, host=site.group_host, calls_fd=site.calls.fd, rendezvous_fd=site.rendezvous.fd
            )
            if len(sites) > 1
            else None,
        )
        for worker, site in enumerate(sites)
    ]
