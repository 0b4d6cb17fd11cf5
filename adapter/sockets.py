"""ZMQ sockets with Baton's limits and keys."""

import socket

import zmq

from adapter.auth import Keys
from adapter.wire import MAX_FRAME

CONNECT_SECONDS = 2  # or the kernel's back-off would outlast a partition by minutes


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
