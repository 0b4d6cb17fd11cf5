"""What a supervisor needs of a launcher, and how workers are told of each other."""

import secrets
import socket
from collections.abc import Callable, Sequence
from typing import Protocol, Self

from msgspec import Struct, structs

from node.process.messages import Boot, Crew, ToEngine
from node.settings import Seat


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


class Berth(Struct, frozen=True, kw_only=True):
    """What a worker has, on the host where it runs."""

    seat: Seat
    folder: str
    host: str  # what its handoff socket is bound to
    advertise_host: str | None
    crew_host: str  # and its links to the rank's other workers
    handoff: Listener
    control: Listener = Listener()  # these three are the lead's alone
    calls: Listener = Listener()
    rendezvous: Listener = Listener()


def assign(boot: Boot, berths: Sequence[Berth]) -> list[Boot]:
    lead = berths[0]
    crew = Crew(
        key=secrets.token_bytes(16),
        lead_host=lead.crew_host,
        calls_port=lead.calls.port,
        rendezvous_port=lead.rendezvous.port,
    )
    boot_id = secrets.token_hex(6)
    return [
        structs.replace(
            boot,
            boot_id=boot_id,
            folder=berth.folder,
            seat=berth.seat,
            settings=structs.replace(boot.settings, advertise_host=berth.advertise_host),
            host=berth.host,
            control_fd=berth.control.fd,
            handoff_fd=berth.handoff.fd,
            handoff_port=berth.handoff.port,
            crew=structs.replace(
                crew, worker=worker, host=berth.crew_host, calls_fd=berth.calls.fd, rendezvous_fd=berth.rendezvous.fd
            )
            if len(berths) > 1
            else None,
        )
        for worker, berth in enumerate(berths)
    ]
