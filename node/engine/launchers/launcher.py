"""What a supervisor needs of a launcher, and how workers are told of each other."""

import secrets
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, Self

from msgspec import Struct, structs

from node.engine.batch_limits import with_batch_limits
from node.process.messages import Boot, ToEngine, WorkerGroup
from node.settings import WorkerSpec
from node.weights.checkpoint import Checkpoint


class Worker(Protocol):
    def send(self, message: object, /) -> None: ...

    async def receive(self) -> ToEngine | None:
        """The worker's next message, or None once it has exited."""

    async def exit_cause(self) -> str:
        """Says how the worker ended. Call it only once the worker has failed or exited."""


class Launcher(Protocol):
    """Each rank has its own launcher. The rank's control address outlives its workers."""

    async def launch(self, boot: Boot, progress: Callable[[str], None]) -> Sequence[Worker]:
        """Starts the workers, lead first, and sends each its own version of `boot`. Raises StartupError."""

    async def stop(self, request: object | None) -> None:
        """Sends the lead the `request`, if any, and gives it a moment to exit. Then calls `kill`."""

    async def kill(self) -> None:
        """Ends whatever the last `launch` started."""


class Listener(Struct, frozen=True):
    fd: int = -1
    port: int = 0

    @classmethod
    def of(cls, listening: socket.socket) -> Self:
        return cls(listening.fileno(), listening.getsockname()[1])


class WorkerSite(Struct, frozen=True, kw_only=True):
    """A worker's device, checkpoint folder and listening sockets, on the host where it runs."""

    spec: WorkerSpec
    folder: str
    draft_folder: str | None = None
    checksum: str = ""  # as in `Boot`
    host: str  # the address that its handoff socket is bound to
    advertise_host: str | None
    group_host: str  # the address for its connections to the rank's other workers
    handoff: Listener
    control: Listener = Listener()  # only the lead has `control`, `calls` and `rendezvous`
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
    model = with_batch_limits(boot.settings, Checkpoint(Path(boot.folder)), [site.spec for site in sites])
    return [
        structs.replace(
            boot,
            boot_id=boot_id,
            folder=site.folder,
            draft_folder=site.draft_folder,
            checksum=site.checksum,
            spec=site.spec,
            settings=structs.replace(boot.settings, model=model, advertise_host=site.advertise_host),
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
