"""Starts a rank's workers as children of the engine, whose listening sockets they inherit."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from msgspec import structs

from adapter.sockets import listen
from node.engine.launchers.launcher import Listener, WorkerSite, assign
from node.engine.weight_checksum import WeightChecksum, needs_checksum
from node.process.child import Child
from node.process.fork_server import ForkServer
from node.process.messages import Boot, ToEngine

_LOOPBACK = "127.0.0.1"  # workers that share a host need only loopback, whatever --host says
_LISTENERS = ("handoff", "control", "calls", "rendezvous")


class LocalLauncher:
    def __init__(
        self,
        control: socket.socket,
        handoffs: Sequence[socket.socket],
        forks: ForkServer | None,
        checksum: WeightChecksum,
    ) -> None:
        self._control, self._handoffs, self._forks, self._checksum = control, handoffs, forks, checksum
        self._children: list[Child[ToEngine]] = []

    async def launch(self, boot: Boot, progress: Callable[[str], None]) -> Sequence[Child[ToEngine]]:
        lead, *followers = (
            WorkerSite(
                spec=spec,
                folder=boot.folder,
                draft_folder=boot.draft_folder,
                host=boot.host,
                advertise_host=boot.settings.advertise_host,
                group_host=_LOOPBACK,
                handoff=Listener.of(handoff),
            )
            for spec, handoff in zip((boot.spec, *boot.spec.followers), self._handoffs, strict=True)
        )
        lead = structs.replace(lead, control=Listener.of(self._control))
        if needs_checksum(boot.settings, boot.spec):
            progress("checksumming weights")
            lead = structs.replace(lead, checksum=await self._checksum.read_off_loop())
        with ExitStack() as opened:
            if followers:
                calls, rendezvous = (Listener.of(opened.enter_context(listen(_LOOPBACK, 0))) for _ in range(2))
                lead = structs.replace(lead, calls=calls, rendezvous=rendezvous)
            sites = [await self._start(site) for site in (lead, *followers)]
        for child, own in zip(self._children, assign(boot, sites), strict=True):
            child.send(own)
        return self._children

    async def _start(self, site: WorkerSite) -> WorkerSite:
        """Starts a worker, and gives its site with the numbers that the sockets have in that process."""
        listeners = {name: listener for name in _LISTENERS if (listener := getattr(site, name)).port}
        fds = [listener.fd for listener in listeners.values()]
        if self._forks is None:
            self._children.append(Child[ToEngine].spawn("node.rank", ToEngine, fds))
            return site
        child, theirs = await self._forks.fork(fds)
        self._children.append(child)
        return structs.replace(site, **{name: Listener(theirs[each.fd], each.port) for name, each in listeners.items()})

    async def stop(self, request: object | None) -> None:
        if self._children:
            await self._children[0].stop(request)
        await self.kill()

    async def kill(self) -> None:
        children, self._children = self._children, []
        await asyncio.gather(*(asyncio.to_thread(child.kill) for child in children))
