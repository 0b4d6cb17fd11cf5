"""ZMQ sockets with Baton's limits and keys, and the addresses that they dial."""

import re
import socket

import zmq

from adapter.auth import Keys
from adapter.wire import MAX_FRAME

CONNECT_SECONDS = 2  # or the kernel's back-off would outlast a partition by minutes
_ADDRESS = re.compile(r"(?:tcp://)?(?:\[([0-9a-f:.]+)\]|([a-z0-9][a-z0-9._-]{0,252})):([0-9]{1,5})/?", re.IGNORECASE)


def address_of(host: str, port: int, scheme: str = "tcp") -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def reachable(bound: str) -> str:
    """The host at which this machine reaches a socket that is bound to `bound`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound)


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address.strip())
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError(f"{address[:100]!r} is not an address like tcp://HOST:PORT")
    return match[1] or match[2], int(match[3])


def listen(host: str, port: int) -> socket.socket:
    """A listening socket that a child process can inherit, and that outlives the child. Port 0 picks a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=4096)
    listener.setblocking(False)
    return listener


def limited(context: zmq.Context[zmq.Socket[bytes]], kind: int) -> zmq.Socket[bytes]:
    made = context.socket(kind)
    made.linger = 0
    made.maxmsgsize = MAX_FRAME
    made.tcp_keepalive = 1
    return made


def dealer(context: zmq.Context[zmq.Socket[bytes]], address: str, keys: Keys | None) -> zmq.Socket[bytes]:
    """A DEALER that is ready to connect to `address`."""
    made = limited(context, zmq.DEALER)
    made.ipv6 = "[" in address
    made.connect_timeout = 1000 * CONNECT_SECONDS
    if keys:
        keys.admit(made)
    return made


def dial(context: zmq.Context[zmq.Socket[bytes]], address: str, keys: Keys | None) -> zmq.Socket[bytes]:
    made = dealer(context, address, keys)
    made.connect(address)
    return made
