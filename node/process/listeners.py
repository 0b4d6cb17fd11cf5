"""Opens the ports that a command was given."""

import socket

from adapter.sockets import listen
from node.settings import StartupError


def bind(host: str, port: int, flag: str) -> socket.socket:
    try:
        return listen(host, port)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise StartupError(f"Can't listen on {host} port {port}: {cause}. See --host and {flag}.") from None


def bind_each(host: str, ports: tuple[int, ...], ranks: int, flag: str) -> list[socket.socket]:
    if ports and len(ports) < ranks:
        raise StartupError(f"{flag} lists {len(ports)} of the {ranks} ports that {ranks} ranks need.")
    return [bind(host, port, flag) for port in ports[:ranks] or (0,) * ranks]
